"""Adds LoRA adapters to a base, and finds the tokens whose embeddings must be trained with them."""

import copy
import logging
from collections.abc import Container, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from qtrain.checkpoints.bare_weights import needed_dense, offered_to_kernels
from qtrain.checkpoints.messages import library_errors_as
from qtrain.checkpoints.skeleton import require_known_ids
from qtrain.checkpoints.text_model import text_modules, towers
from qtrain.data.encoding import Example
from qtrain.errors import QtrainError, located, one_line
from qtrain.layers.embedding import QuantEmbedding
from qtrain.layers.experts.routers import router_linears
from qtrain.layers.experts.share import alone
from qtrain.layers.experts.stacks import is_experts
from qtrain.layers.packed import Packed
from qtrain.settings import TrainSettings
from qtrain.training.adapter_files import read_adapter, read_adapter_config
from qtrain.training.expert_adapters import beside_experts, expert_parameters, mistaken_for_experts, routed_experts

logger = logging.getLogger(__name__)


class _Places(NamedTuple):
    """What is adapted or trained, as `LoraConfig` names it."""

    target_modules: str | list[str]
    modules_to_save: list[str] | None
    trainable_token_indices: dict[str, list[int]] | None
    target_parameters: list[str] | None = None
    ensure_weight_tying: bool = False


def add_adapters(base: PreTrainedModel, settings: TrainSettings, token_ids: Sequence[int] = ()) -> PeftModel:
    """To the text model only. `token_ids` are tokens whose embeddings are trained too."""
    modules, is_all = text_modules(base), settings.target_modules == ["all-linear"]
    targets = _all_linear(base, modules) if is_all else _paths_named(modules, settings, "target_modules")
    if needed := sorted(needed_dense(base).intersection(targets)):
        name = needed[0].rpartition(".")[2]
        raise QtrainError(f"target_modules names {name}, whose weight the model reads itself, passing any adapter by")
    saved = _paths_named(modules, settings, "modules_to_save")
    for path in saved:
        if any(isinstance(part, Packed) for part in modules[path].modules()):
            name = path.rpartition(".")[2]
            raise QtrainError(f"modules_to_save names {name}, which is quantized and cannot be trained in full")

    rows = token_rows(base, token_ids, [*settings.modules_to_save, *settings.target_modules])
    is_tied = getattr(base.config, "tie_word_embeddings", False)
    stays_tied = is_tied and any(modules[path] is base.get_input_embeddings() for path in saved)
    places = partial(_Places, trainable_token_indices=rows, ensure_weight_tying=stays_tied)
    parameters = expert_parameters(base, settings)
    if routed_experts(base):  # PEFT's "all-linear" would take the routers too, and double some ranks
        linears = beside_experts(_within_pefts_reach(base, targets, is_all), dict(base.named_modules()))
        return _adapted(base, settings, places(linears, saved or None, target_parameters=parameters))
    # By anything less than whole paths, PEFT would find the layers that were left out too.
    if towers(base) or (is_all and len(targets) < len(_linears(base, modules))):
        return _adapted(base, settings, places(targets, saved or None))
    names = "all-linear" if is_all else settings.target_modules
    return _adapted(base, settings, places(names, settings.modules_to_save or None))


def add_adapters_of(checkpoint: Path, base: PreTrainedModel) -> PeftModel:
    """In the places where the run has them, which the release that began it chose. Their weights are not set."""
    try:
        read_adapter_config(str(checkpoint))
    except QtrainError as error:
        raise QtrainError(
            f"{checkpoint / 'adapter_config.json'} is missing or damaged; remove {checkpoint.name} to go back to an "
            "earlier one, or the start"
        ) from error
    config, _ = read_adapter(str(checkpoint), base)
    config.base_model_name_or_path, config.revision, config.inference_mode = base.name_or_path, None, False
    with located(checkpoint):
        return trainable_model(base, config)


def adapted_names(model: PeftModel) -> str:
    """What has adapters, in words."""
    layers = {path: part for path, part in model.named_modules() if isinstance(part, LoraLayer)}
    names = []
    for path, layer in layers.items():
        *_, parent, name = path.replace(".base_layer", "").split(".")
        own = f"{name}.{layer.parameter_name}" if isinstance(layer, ParamWrapper) else name
        names.append(f"{parent}.{own}" if "expert" in parent else own)
    return ", ".join(dict.fromkeys(names))


def _adapted(base: PreTrainedModel, settings: TrainSettings, places: _Places) -> PeftModel:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        use_rslora=settings.rslora,
        use_dora=settings.dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
        **copy.deepcopy(places._asdict()),  # PEFT adds to the lists, and some are the settings'
    )
    return trainable_model(base, config)


def trainable_model(base: PreTrainedModel, config: Any) -> PeftModel:
    has_experts, targets = bool(routed_experts(base)), copy.copy(config.target_modules)
    try:
        model = get_peft_model(base, config)
    except ValueError as error:
        raise QtrainError(f"PEFT cannot add these adapters: {one_line(error)}") from error
    if has_experts:  # PEFT shortens a long list to names that it would read as the experts' when it loads them
        config.target_modules = targets
    for parameter in model.parameters():
        if parameter.requires_grad:  # 16-bit weights would round small updates away, and a loss scaler refuses them
            parameter.data = parameter.data.float()
    return model


def untrained_tokens(
    base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example], but: Container[int] = ()
) -> list[int]:
    """The added tokens in the data that the model never learnt, as a base model never learnt its chat tokens.

    Their embeddings are zero or, having all had the same gradient, point the same way as another's. In SmolLM2-135M
    the cosine is 0.9998 or more for the chat tokens, and 0.993 or less once it has been tuned on them. Rounding
    lowers both: to 0.997 and 0.986 at 5 bits, and to 0.997 and 0.984 at 4.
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
    least_cosine = 0.996 - 4.0**-table.format.code_bits if isinstance(table, QuantEmbedding) else 0.999
    has_twin = ((directions @ directions.T).fill_diagonal_(0) > least_cosine).any(dim=1)
    is_zero = rows.norm(dim=1) < 0.01 * embedding.norm(dim=1).median()
    found = [token for token, untrained in zip(added, has_twin | is_zero, strict=True) if untrained and used[token]]
    if found := [token for token in found if token not in but]:
        names = ", ".join(tokenizer.convert_ids_to_tokens(found))
        logger.info(f"The model never learnt the tokens {names}, so their embeddings are trained too.")
    return found


def _all_linear(base: PreTrainedModel, modules: dict[str, nn.Module]) -> list[str]:
    """Those whose adapters text would reach, also in stock transformers with any kernels. Routers get none."""
    linears, bare = _linears(base, modules), needed_dense(base) | offered_to_kernels(base) | router_linears(base)
    # A recurrent layer's kernels may refuse a model that waits on the host, and such models have no idle layers.
    is_recurrent = any(isinstance(module, nn.Conv1d) for module in modules.values())
    idle = set() if is_recurrent else _idle_linears(base)
    # llama.cpp applies no adapter to this one of Gemma 4's, so a run with it could not be a GGUF LoRA.
    bare |= {path for path in linears if path.endswith(".per_layer_model_projection")}
    if "mamba" in base.config.model_type:  # PEFT refuses it there, even where no kernel would take it
        bare |= {path for path in linears if path.endswith(".out_proj")}
    return [path for path, module in linears.items() if path not in bare and module not in idle]


def _within_pefts_reach(base: PreTrainedModel, targets: list[str], may_skip: bool) -> list[str]:
    if mistaken := mistaken_for_experts(base, targets):
        fault = "this release of PEFT takes shared experts and dense MLPs for routed experts"
        if not may_skip:
            raise QtrainError(f"{mistaken[0]} cannot be adapted: {fault}; install peft 0.22 or later")
        logger.warning(f"{len(mistaken)} linear layers get no adapters, since {fault}. Install peft 0.22 or later.")
    return [path for path in targets if path not in mistaken]


def _linears(base: PreTrainedModel, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    head = base.get_output_embeddings()
    return {path: part for path, part in modules.items() if isinstance(part, nn.Linear | Conv1D) and part is not head}


@torch.no_grad()
def _idle_linears(base: PreTrainedModel) -> set[nn.Module]:
    """Those that text does not call, such as cross-attention's. All give zeros in this pass, so it costs little."""
    linears = [module for module in base.modules() if isinstance(module, nn.Linear | Conv1D)]
    idle = set(linears)

    def note(layer: Any, x: Tensor) -> Tensor:
        idle.discard(layer)
        return x.new_zeros(*x.shape[:-1], layer.nf if isinstance(layer, Conv1D) else layer.out_features)

    for layer in linears:
        vars(layer)["forward"] = partial(note, layer)
    try:
        with library_errors_as(f"{base.config.model_type} cannot run on text alone"), alone():
            base(input_ids=torch.ones(1, 4, dtype=torch.long, device=base.device), use_cache=False)
    finally:
        for layer in linears:
            del layer.forward
    return idle


def _paths_named(modules: dict[str, nn.Module], settings: TrainSettings, setting: str) -> list[str]:
    paths = []
    for name in getattr(settings, setting):
        if not (found := [path for path in modules if path == name or path.endswith(f".{name}")]):
            # PEFT passes over a misspelt name if any other matches.
            names = {path.rpartition(".")[2] for path, module in modules.items() if hasattr(module, "weight")}
            hint = "; for the routed experts there is adapt_experts" * any(map(is_experts, modules.values()))
            raise QtrainError(
                f"{setting} names {name}, but the text model's layers are {', '.join(sorted(names))}{hint}"
            )
        paths += found
    return paths


def token_rows(base: PreTrainedModel, ids: Sequence[int], trained: Sequence[str]) -> dict[str, list[int]] | None:
    """The rows to train in the embedding and the head, unless those tables are among the modules that are `trained`."""
    names = {module: path.rpartition(".")[2] for path, module in base.named_modules()}
    embedding, head = names[base.get_input_embeddings()], names[base.get_output_embeddings()]
    untouched = [name for name in (embedding, head) if not any(path.rpartition(".")[2] == name for path in trained)]
    is_tied = getattr(base.config, "tie_word_embeddings", False)
    if ids and is_tied and untouched == [embedding]:
        raise QtrainError(
            f"rows of {embedding} cannot be trained on their own while the tied {head} is; "
            f"in a new adapter, add {embedding} to modules_to_save"
        )
    if is_tied:
        untouched = [name for name in untouched if name != head]
    return {name: list(ids) for name in untouched if ids} or None
