"""A transformers model with no weights yet, and the names under which a checkpoint holds them."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import SupportsInt

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_utils import set_zero3_state
from transformers.pytorch_utils import Conv1D

from qtrain.checkpoints.messages import library_errors_as
from qtrain.checkpoints.sharding import refuse_zero_init
from qtrain.checkpoints.tensors import Shapes
from qtrain.checkpoints.text_model import decoder_path, towers
from qtrain.errors import QtrainError
from qtrain.layers.experts.routers import router_modules
from qtrain.layers.experts.stacks import is_experts, projection_shape
from qtrain.model_parts import CLASSIFIER, is_classifier, language_model_of

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")

# Constants that older releases of transformers saved and newer ones compute.
_COMPUTED = r"(rotary_emb\.inv_freq|position_ids|(attn|attention)\.(masked_)?bias)$"

_MOST_WEIGHTS = 2**33  # in one tensor; the largest embeddings have under a third of that
_MOST_STACKED_WEIGHTS = 2**35  # Kimi K2's experts have a third of that
_MOST_EXPERTS = 2**12
_MOST_TABLE_BYTES = 2**30


def build_skeleton(config: PreTrainedConfig, dtype: torch.dtype, classifies: bool = False) -> PreTrainedModel:
    """Parameters are on the meta device, so one that nothing fills cannot pass for a trained one."""
    refuse_zero_init()
    if describes_a_classifier(config) and not classifies:
        raise QtrainError("this is a sequence classifier, which only qtrain.load takes; use a causal language model")
    # Once ZeRO-3 is configured, `from_config` would partition the empty parameters, and wrappers build their parts so.
    with library_errors_as("transformers cannot build the model that config.json describes"), set_zero3_state():
        model_class = _classifier_class(config) if classifies else _model_class(config)
        for part in configs_in(config):
            part.dtype = dtype
        if getattr(config.get_text_config(), "attn_logit_softcapping", None):
            config._attn_implementation = "eager"  # SDPA has no soft cap, and some releases drop it without a word
        with torch.device("meta"):  # buffers too, which the real skeleton computes
            outline = model_class(config)
        if classifies and not is_classifier(outline):
            raise QtrainError(f"{model_class.__name__} has no `score` on top of a decoder")
        refuse_experts(outline)
        _refuse_absurd_sizes(outline)
        _check_routing(outline)
        with init_empty_weights(include_buffers=False):
            model = model_class(config)
        model.tie_weights()
    _check_rope(model)
    return model


def configs_in(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """Itself, and those of its text model and its towers."""
    yield config
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            yield from configs_in(part)


def _model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """A multimodal config's causal class may leave the towers out, so it comes second."""
    is_seq2seq = any(getattr(part, "is_encoder_decoder", False) for part in (config, config.get_text_config()))
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not is_seq2seq:
        wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        try:
            inspect.signature(wrapper.forward).bind(None, input_ids=None)
        except TypeError as error:
            raise QtrainError(f"{config.model_type} cannot run on text alone: {error}") from error
        return wrapper
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise QtrainError(f"{config.model_type} is not a causal language model")
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def describes_a_classifier(config: PreTrainedConfig) -> bool:
    return any(str(name).endswith(CLASSIFIER) for name in config.architectures or ())


def _classifier_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    _model_class(config)  # which must exist too
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise QtrainError(f"transformers has no sequence classifier for {config.model_type}")
    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]


def _check_rope(model: PreTrainedModel) -> None:
    for name, frequencies in model.named_buffers():
        if not name.endswith("inv_freq") or frequencies.is_meta:
            continue
        if not frequencies.isfinite().all():
            raise QtrainError("the config's RoPE settings give frequencies that are NaN or infinite")
        # Scaled RoPE follows partial_rotary_factor even in these, whose attention turns every channel.
        if (config := model.config).model_type in ("llama", "mistral", "qwen2", "qwen3"):
            size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            if (turned := 2 * len(frequencies)) != size:
                raise QtrainError(f"the config's RoPE settings turn {turned} channels, but a head has {size}")


def _refuse_absurd_sizes(outline: nn.Module) -> None:
    stacks = {stack for module in filter(is_experts, outline.modules()) for stack in module.parameters()}
    for name, weight in outline.named_parameters():
        if weight.numel() > (_MOST_STACKED_WEIGHTS if weight in stacks else _MOST_WEIGHTS):
            raise QtrainError(f"the config gives {name} the shape {list(weight.shape)}, which no model has")
    tables = {name: buffer.nbytes for name, buffer in outline.named_buffers()}
    if (size := sum(tables.values())) > _MOST_TABLE_BYTES:
        largest = max(tables, key=tables.__getitem__)
        raise QtrainError(f"the config implies {size:,} bytes of tables such as {largest}; the limit is 1 GiB")


def _check_routing(model: nn.Module) -> None:
    for path, (count, active) in expert_counts(model).items():
        if not 0 < count <= _MOST_EXPERTS:
            raise QtrainError(f"the config gives {path} {count:,} experts, but must give from 1 to {_MOST_EXPERTS:,}")
        if active is not None and not 0 < active <= count:
            raise QtrainError(f"the config sends each token to {active} of the {count} experts in {path}")


def expert_counts(model: nn.Module) -> dict[str, tuple[int, int | None]]:
    """By their module's path: how many there are, and how many serve a token, if the model says."""
    counts = {}
    for path, experts in model.named_modules():
        if is_experts(experts):
            near = model.get_submodule(path.rpartition(".")[0]).modules()
            said = [vars(module).get("top_k") for module in near] + [getattr(experts.config, "top_k_experts", None)]
            counts[path] = projection_shape(experts, "down_proj")[0], next((k for k in said if k is not None), None)
    return counts


def refuse_experts(model: nn.Module) -> None:
    """Those that do not follow transformers' experts interface, and so could not be packed.

    By the modules: a dense model's config can count experts that none of its layers has.
    """
    if any(map(is_experts, model.modules())):
        return
    for name, module in model.named_modules():
        counts = [] if isinstance(module, PreTrainedModel) else [vars(module).get(key) for key in _EXPERT_COUNTS]
        if name.endswith(".experts") or any(isinstance(count, int) and count > 1 for count in counts):
            kind = language_model_of(model).config.get_text_config().model_type
            raise QtrainError(
                f"{kind}'s experts do not follow transformers' experts interface, so qtrain cannot load them"
            )


def require_known_ids(model: nn.Module, largest: SupportsInt) -> None:
    if int(largest) >= (known := language_model_of(model).config.get_text_config().vocab_size):
        raise QtrainError(f"the tokenizer gives ids beyond the model's {known} embeddings; they do not match")


def linear_shapes(model: nn.Module, prefix: str = "") -> Shapes:
    """Of the layers that a QuantLinear can replace."""
    linears = [pair for pair in model.named_modules(prefix=prefix) if isinstance(pair[1], nn.Linear | Conv1D)]
    return {name: tuple(out_by_in(module, module.weight).shape) for name, module in linears}  # type: ignore[misc]


def router_shapes(model: nn.Module) -> Shapes:
    """Most routers were linear layers before transformers 5, so a tool may have quantized any."""
    weights = {path: module._parameters.get("weight") for path, module in router_modules(model).items()}
    return {path: (len(w), w.shape[1]) for path, w in weights.items() if w is not None and w.ndim == 2}


def out_by_in(module: nn.Module, weight: Tensor) -> Tensor:
    """A view. GPT-2's `Conv1D` is a linear stored transposed."""
    return weight.T if isinstance(module, Conv1D) else weight


def tensor_renamer(model: PreTrainedModel) -> Callable[[str], str]:
    """Maps a checkpoint's tensor names to the model's, by transformers' own rules."""
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    # Some checkpoints were saved from the model without its head, as GPT-2's were, or from a wrapper's text model.
    homes = [("", model.base_model_prefix)] + ([("model.", decoder_path(model))] if towers(model) else [])
    modules = dict(model.named_modules())
    known = modules.keys() | model.state_dict().keys()
    moves = {
        start + child: f"{home}.{child}"
        for start, home in homes
        for child, _ in (modules[home].named_children() if home in modules else ())
        if start + child not in known
    }

    def rename(stored: str) -> str:
        name = stored
        for rule in renamings:
            name, _ = rule.rename_source_key(name)
        if stored in known and name not in known:  # a rule for another layout has caught it, as DeepSeek-V4's norm
            return stored
        start = next((start for start in moves if name.startswith(f"{start}.")), None)
        return moves[start] + name.removeprefix(start) if start else name

    return rename


def stays_float32(model: PreTrainedModel, name: str, dtype: torch.dtype = torch.bfloat16) -> bool:
    """Whether transformers keeps this tensor so in a model of `dtype`, as it does DeepSeek's routers."""
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in model._get_dtype_plan(dtype))


def is_spare(model: PreTrainedModel, name: str) -> bool:
    """Whether a checkpoint may hold this tensor although the model has no place for it."""
    return bool(re.search(_COMPUTED, name)) or is_set_aside(model, name)


def is_set_aside(model: PreTrainedModel, name: str) -> bool:
    """Whether it belongs to a part that transformers does without, such as layers that predict further tokens."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    return not re.search(_COMPUTED, name) and any(re.search(pattern, name) for pattern in patterns)
