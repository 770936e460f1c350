"""A whole GGUF model with the adapter merged: what can be asked for. It imports `gguf` only when it is called."""

from pathlib import Path

from torch import nn

from qtrain.checkpoints.gguf_source import is_gguf, require_gguf_package
from qtrain.errors import QtrainError, located
from qtrain.export.merge import mergeable_model

# llama.cpp's names for a whole file, where its tensors are all of types that qtrain reads.
KINDS = (
    *("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"),
    *("Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "IQ4_NL", "IQ4_XS"),
)


def write_gguf_model(
    model: nn.Module,
    source: str,
    path: Path,
    kind: str | None,
    calibration_text: str | None,
    chat_template: str | dict[str, str] | None = None,
    seed: int = 0,
) -> None:
    """Write the GGUF base `source` again, with `model`'s weights.

    Args:
        model: a PEFT model over `source`, in float32 on the CPU.
        source: a GGUF file, as `qtrain.load` takes it.
        path: the file to write. Its folder also holds scratch files for a while.
        kind: one of `KINDS`, or None for each tensor's own type.
        calibration_text: what the layers' inputs are measured on, for rounding.
        chat_template: replaces the file's.
        seed: for stochastic rounding.
    """
    if kind is not None and kind.upper() not in KINDS:
        raise QtrainError(f"the GGUF type {kind!r} is not supported; choose from {', '.join(KINDS)}")
    base = mergeable_model(model)
    with located(source):
        if not is_gguf(source):
            raise QtrainError(
                "a GGUF model can be written only from a GGUF base. Merge with --format dense and give the folder to "
                "llama.cpp's convert_hf_to_gguf.py, or write the adapter alone with --format gguf-lora"
            )
        require_gguf_package()
    from qtrain.export.gguf_merge import write_merged

    write_merged(base, source, path, kind and kind.upper(), calibration_text, chat_template, seed)
