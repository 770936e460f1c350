"""Files that other tools wrote, kept outside the repository. Tests that need them skip without them."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("QTRAIN_SHARED", Path(__file__).parents[3] / "shared"))
_PARENTS = ("fixtures", "fixtures-next")

GPTQ_FIXTURES = [
    "gptq-2bit-g64-v2",
    "gptq-3bit-g64-asym",
    "gptq-4bit-g128-sym",
    "gptq-4bit-g32-asym-descact",
    "gptq-8bit-perchannel",
]
QUIP_FIXTURES = [
    *(f"quip-qfa-{name}" for name in ("e8p12-rand", "e8p12-norand", "e8p12-options", "rvq3b", "rvq4b", "rvq4b-minus1")),
    *(f"quip-official-{name}" for name in ("e8p12", "rvq3b", "rvq4b")),
]
NEWER_FIXTURES = [
    *(f"format-ct-{name}" for name in ("fp8-dynamic", "w8a8-int8", "nvfp4", "mxfp4")),
    *("format-autoround", "format-autoround-asym"),
]

MIXTURE_FIXTURES = [
    *(f"moe-qwen3-{name}" for name in ("gptq", "ct-w4a16", "ct-fp8-block", "gguf", "gguf-mxfp4")),
    *("moe-mixtral-ct-w4a16", "moe-gptoss-mxfp4", "family-deepseek-v3-fp8-block"),
]


def fixture_folder(name):
    for parent in _PARENTS:
        if (folder := SHARED / parent / name).exists():
            return folder
    assert not all((SHARED / parent).exists() for parent in _PARENTS), f"there is no fixture {name}"
    pytest.skip(f"needs {name} in {SHARED / 'fixtures'} or fixtures-next")
