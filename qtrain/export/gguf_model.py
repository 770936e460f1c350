"""A whole GGUF model with the adapter merged: what can be asked for. It imports `gguf` only when it is called."""

from pathlib import Path

from torch import nn
from transformers import PreTrainedTokenizerBase

from qtrain.checkpoints.gguf_source import is_gguf, require_gguf_package
from qtrain.errors import QtrainError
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
    tokenizer: PreTrainedTokenizerBase | None = None,
    as_chat: bool = True,
    seed: int = 0,
) -> None:
    """Write `model`'s text model, with its adapter merged.

    Args:
        model: a PEFT model over `source`, on the CPU.
        source: the base, as `qtrain.load` takes it. A GGUF file gives its metadata and its tensors' types.
        path: the file to write. Its folder also holds scratch files for a while.
        kind: one of `KINDS`. None keeps a GGUF base's types, and is Q8_0 for any other.
        calibration_text: what the layers' inputs are measured on, for rounding.
        tokenizer: a GGUF base needs none, and takes only its chat template.
        as_chat: whether the model is asked through that template.
        seed: for stochastic rounding.
    """
    if kind is not None and (kind := kind.upper()) not in KINDS:
        raise QtrainError(f"the GGUF type {kind!r} is not supported; choose from {', '.join(KINDS)}")
    base, template = mergeable_model(model), tokenizer.chat_template if tokenizer else None
    require_gguf_package()
    from qtrain.checkpoints.gguf import GgufCheckpoint
    from qtrain.export.gguf_merge import write_merged
    from qtrain.export.gguf_outline import outline_of

    if is_gguf(source):
        write_merged(base, GgufCheckpoint(source), path, kind, calibration_text, template, seed)
    else:
        assert tokenizer is not None
        outline = outline_of(base, tokenizer, as_chat and bool(template))
        write_merged(base, outline, path, kind or "Q8_0", calibration_text, template, seed)
