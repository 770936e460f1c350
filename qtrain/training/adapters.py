"""Adds LoRA adapters to a base, and finds the tokens whose embeddings must be trained with them."""

import logging
from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from qtrain.checkpoints.skeleton import require_known_ids
from qtrain.errors import QtrainError, one_line
from qtrain.layers.embedding import QuantEmbedding
from qtrain.layers.packed import Packed
from qtrain.training.data.encoding import Example
from qtrain.training.settings import TrainSettings

logger = logging.getLogger(__name__)


def add_adapters(base: PreTrainedModel, settings: TrainSettings, token_ids: Sequence[int] = ()) -> PeftModel:
    """`token_ids` are tokens whose embeddings are trained too."""
    targets = "all-linear" if settings.target_modules == ["all-linear"] else settings.target_modules
    for name in [] if targets == "all-linear" else targets:
        _modules_named(base, name, "target_modules")
    for name in settings.modules_to_save:
        modules = _modules_named(base, name, "modules_to_save")
        if any(isinstance(part, Packed) for module in modules for part in module.modules()):
            raise QtrainError(f"modules_to_save names {name}, which is quantized and cannot be trained in full")

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=targets,
        modules_to_save=settings.modules_to_save or None,
        use_rslora=settings.rslora,
        use_dora=settings.dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
        trainable_token_indices=_token_rows(base, token_ids, settings),
    )
    try:
        model = get_peft_model(base, config)
    except ValueError as error:
        raise QtrainError(f"PEFT cannot add these adapters: {one_line(error)}") from error
    for parameter in model.parameters():
        if parameter.requires_grad:  # 16-bit weights would round small updates away, and a loss scaler refuses them
            parameter.data = parameter.data.float()
    return model


def untrained_tokens(
    base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example]
) -> list[int]:
    """The added tokens in the data that the model never learnt, as a base model never learnt its chat tokens.

    Their embeddings are zero or, having all had the same gradient, point the same way as another's. In SmolLM2-135M
    the cosine is 0.9998 or more for the chat tokens, and 0.993 or less once it has been tuned on them.
    """
    table = base.get_input_embeddings()
    embedding = table.dequantize() if isinstance(table, QuantEmbedding) else table.weight
    used = np.zeros(max(len(tokenizer), len(embedding)), dtype=bool)
    for example in examples:
        used[example.ids] = True
    require_known_ids(base, np.flatnonzero(used).max(initial=0))

    added = [token for token in sorted(tokenizer.added_tokens_decoder) if token < len(embedding)]
    rows = embedding[added].float()
    directions = F.normalize(rows, dim=1)
    has_twin = ((directions @ directions.T).fill_diagonal_(0) > 0.999).any(dim=1)
    is_zero = rows.norm(dim=1) < 0.01 * embedding.norm(dim=1).median()
    found = [token for token, untrained in zip(added, has_twin | is_zero, strict=True) if untrained and used[token]]
    fault = f"The model never learnt the tokens {', '.join(tokenizer.convert_ids_to_tokens(found))}"
    if found and isinstance(table, QuantEmbedding):
        logger.warning(
            f"{fault}, and its embedding is quantized, so their rows cannot be trained: it may never tell them apart, "
            "or end its turn. Use an instruction-tuned model, a file whose token_embd is F16, or no chat template."
        )
        return []
    if found:
        logger.info(f"{fault}, so their embeddings are trained too.")
    return found


def _modules_named(base: nn.Module, name: str, setting: str) -> list[nn.Module]:
    modules = [module for path, module in base.named_modules() if path == name or path.endswith(f".{name}")]
    if not modules:  # PEFT passes over a misspelt name if any other matches
        names = {path.rpartition(".")[2] for path, module in base.named_modules() if hasattr(module, "weight")}
        raise QtrainError(f"{setting} names {name}, but the model's layers are {', '.join(sorted(names))}")
    return modules


def _token_rows(base: PreTrainedModel, ids: Sequence[int], settings: TrainSettings) -> dict[str, list[int]] | None:
    """The rows to train in the embedding and the head, unless the settings train those tables already."""
    names = {module: path.rpartition(".")[2] for path, module in base.named_modules()}
    embedding, head = names[base.get_input_embeddings()], names[base.get_output_embeddings()]
    trained = (*settings.modules_to_save, *settings.target_modules)
    untouched = [name for name in (embedding, head) if name not in trained]
    if ids and base.config.tie_word_embeddings and untouched == [embedding]:
        raise QtrainError(
            f"rows of {embedding} cannot be trained on their own while the tied {head} is; "
            f"add {embedding} to modules_to_save"
        )
    if base.config.tie_word_embeddings or isinstance(base.get_output_embeddings(), Packed):
        untouched = [name for name in untouched if name != head]
    return {name: list(ids) for name in untouched if ids} or None
