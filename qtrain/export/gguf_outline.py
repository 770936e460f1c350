"""The GGUF file that a model would be, without its weights. It is read back, to prove that it is the same model."""

import copy
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qtrain.checkpoints.experts import expert_weights
from qtrain.checkpoints.gguf_contents import GgufContents, squeezed, stored_shapes
from qtrain.checkpoints.gguf_experts import stack_names
from qtrain.checkpoints.gguf_file import GgufFile
from qtrain.checkpoints.gguf_layout import architecture_of, gguf_name
from qtrain.checkpoints.skeleton import build_skeleton
from qtrain.checkpoints.text_model import decoder_path
from qtrain.errors import QtrainError
from qtrain.export.gguf_metadata import describe
from qtrain.export.gguf_vocabulary import vocabulary_fields
from qtrain.export.gguf_writing import encoded, field
from qtrain.export.merge import untied_skeleton

# A file cannot hold every value of these.
_ASSUMED = (
    "hidden_act",
    "hidden_activation",
    "layer_types",
    "query_pre_attn_scalar",
    "norm_topk_prob",
    "linear_value_head_dim",
)


def outline_of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, as_chat: bool) -> GgufContents:
    """Of the text model, in F32. It has no head, which the writer adds if that differs from the embedding."""
    family, skeleton = architecture_of(model.config), untied_skeleton(model, torch.float32)
    decoder: Any = skeleton.get_submodule(decoder_path(skeleton))
    fields, tables = describe(decoder, family)
    fields |= {"general.architecture": family, "general.type": "model"}
    fields |= vocabulary_fields(tokenizer, decoder.config.vocab_size, family, as_chat)

    tensors = {key: encoded("F32", tuple(table.shape), table.detach) for key, table in tables.items()}
    for key, shape in _shapes(decoder, family).items():
        tensors[key] = encoded("F32", shape, partial(torch.empty, shape, device="meta"))
    outline = GgufContents(GgufFile({key: field(value) for key, value in fields.items()}, tensors))
    if differences := _differences(decoder, build_skeleton(copy.deepcopy(outline.config), torch.float32).model):
        raise QtrainError(
            f"a GGUF file cannot hold this model's {differences[0]}, so llama.cpp would give other logits"
        )
    return outline


def _shapes(decoder: Any, family: str) -> dict[str, tuple[int, ...]]:
    stacks = {weights.name: weights for weights in expert_weights(decoder)}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in stored_shapes(decoder).items():
        if name in stacks:  # Gemma 4's gate and up are one tensor
            keys = stack_names(stacks[name], joined=family == "gemma4")
            shapes |= dict.fromkeys(keys, (shape[0], shape[1] // len(keys), shape[2]))
        else:
            shapes[gguf_name(f"model.{name}", decoder.config)] = squeezed(shape)
    return shapes


def _differences(own: Any, read: Any) -> list[str]:
    settings, assumed = own.config.to_dict(), read.config.to_dict()
    names = [name for name in _ASSUMED if name in settings and name in assumed and settings[name] != assumed[name]]
    return names + ["rope_parameters"] * (not _turn_alike(own.rotary_emb, read.rotary_emb))


def _turn_alike(*rotaries: Any) -> bool:
    def numbers(rotary: Any) -> torch.Tensor:
        scales = [scale for name, scale in sorted(vars(rotary).items()) if name.endswith("attention_scaling")]
        return torch.cat([torch.tensor(scales), *(table for _, table in sorted(rotary.named_buffers()))])

    first, second = map(numbers, rotaries)
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=0)
