"""Saves PEFT adapters, and loads them with the checks that PEFT lacks."""

import math
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.utils import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from qtrain.checkpoints.folder import Folder
from qtrain.checkpoints.messages import FROM_BAD_VALUES, library_errors_as
from qtrain.checkpoints.record import Record, stop_tokens_of
from qtrain.checkpoints.tensors import is_finite
from qtrain.errors import QtrainError, allocating, located, one_line
from qtrain.training.adapter_paths import fit_paths
from qtrain.training.new_tokens import grow_to_fit

# PEFT checks few of a configuration's values. A bad one of these would not even fail before the first pass.
_FIELD_TYPES = {"base_model_name_or_path": str, "revision": str, "use_rslora": bool, "use_dora": bool}
_FIELD_TYPES |= {"alora_invocation_tokens": list}
_OF_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


def save_adapter(model: nn.Module, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
    """Saved from inside any wrapper, whose name would otherwise get into the keys. A sharded model needs `weights`:
    its trained parameters, whole."""
    is_bare = isinstance(model, PeftModel)  # Accelerate would take seconds to import DeepSpeed, to look for its wrapper
    adapted: Any = model if is_bare else extract_model_from_parallel(model, keep_torch_compile=False)
    state = None if weights is None else dict(adapted.named_buffers()) | _under_every_name(adapted, weights)
    adapted.save_pretrained(folder, save_embedding_layers=False, state_dict=state)


def _under_every_name(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A head that is trained with its embedding has the same weight."""
    first = {weight: name for name, weight in model.named_parameters() if name in weights}
    named = model.named_parameters(remove_duplicate=False)
    return {name: weights[first[weight]] for name, weight in named if weight in first} | weights


def restore_adapter(model: PeftModel, folder: Path) -> None:
    _, stored = read_adapter(str(folder), model.get_base_model())
    set_weights(model, stored, str(folder))


def set_weights(model: PeftModel, stored: dict[str, Tensor], source: str) -> None:
    set_peft_model_state_dict(model, _matching_weights(model, stored, source))


def read_adapter(source: str, base: PreTrainedModel) -> tuple[PeftConfig, dict[str, Tensor]]:
    """Its config and its weights, by the paths that `base` has. That gains rows for any new tokens."""
    config, stored = read_adapter_config(source), _read_weights(source)
    with located(source):
        config, stored = fit_paths(config, stored, base)
        grow_to_fit(base, config, stored)
    return config, stored


def read_adapter_config(source: str) -> PeftConfig:
    with located(source):
        if Path(source).expanduser().is_file():
            raise QtrainError("this is a file; give the adapter's folder, which holds adapter_config.json")
        if (fields := (folder := Folder(source)).read_json("adapter_config.json")) is None:
            raise QtrainError("adapter_config.json is missing; an unfinished run has its adapter in checkpoint-N")
        with located("adapter_config.json"):
            _check_fields(fields)
    try:
        return PeftConfig.from_pretrained(_home_of(folder, "adapter_config.json"))
    except FROM_BAD_VALUES as error:
        raise QtrainError(f"{source}: PEFT cannot read adapter_config.json: {one_line(error)}") from error


def load_adapter(base: PreTrainedModel, source: str) -> PeftModel:
    """Unlike `PeftModel.from_pretrained`, refuses an adapter whose tensors do not match the base one for one."""
    config, stored = read_adapter(source, base)
    if config.task_type == "SEQ_CLS":
        raise QtrainError(f"{source} is a classifier's adapter; use it from Python, over qtrain.load(num_labels=...)")
    longest = max((size for tensor in stored.values() for size in tensor.shape), default=0)
    if isinstance(config, LoraConfig) and not config.rank_pattern and config.r > longest:  # before PEFT allocates it
        raise QtrainError(f"{source}: adapter_config.json has r={config.r}, which none of the adapter's tensors has")
    config.base_model_name_or_path, config.inference_mode = base.name_or_path, True
    try:
        with allocating():
            model = get_peft_model(base, config)
    except QtrainError:
        raise
    except FROM_BAD_VALUES as error:
        fault = "does not fit this model, or its adapter_config.json is damaged"
        raise QtrainError(f"{source} {fault}: {one_line(error)}") from error
    set_weights(model, stored, source)
    with located(source):
        if record := Record.read(Folder(source).or_cache()):
            base.generation_config.eos_token_id = sorted({*stop_tokens_of(base), *record.stop_tokens}) or None
    return model.eval()


def _check_fields(fields: dict[str, Any]) -> None:
    for name, kind in _FIELD_TYPES.items():
        if not isinstance(fields.get(name), kind | None):
            raise QtrainError(f"{name} is {fields[name]!r}, but must be a {kind.__name__}")
    for name in ("r", "lora_alpha") if fields.get("peft_type") == "LORA" else ():  # a default would rescale the adapter
        if type(fields.get(name)) not in (int, float) or not 0 < fields[name] < math.inf:
            raise QtrainError(f"{name} is {fields.get(name, 'missing')}, but must be a number above 0")
    if fields.get("megatron_config"):  # PEFT would import whichever module the file names
        raise QtrainError("megatron_config is set, but qtrain's models have no Megatron layers")


def _read_weights(source: str) -> dict[str, Tensor]:
    with located(source):
        home = _home_of(Folder(source), "adapter_model.safetensors", "adapter_model.bin")
    try:
        weights = load_peft_weights(home, device="cpu")  # which reads a pickle with weights_only
    except (OSError, ValueError, SafetensorError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        is_pickle = isinstance(error, pickle.UnpicklingError)  # whose message advises loading it unsafely
        reason = "the file is damaged, or holds more than tensors" if is_pickle else one_line(error)
        raise QtrainError(f"{source}: cannot read the adapter's weights: {reason}") from error
    if broken := [name for name, tensor in weights.items() if not is_finite(tensor.float())]:
        raise QtrainError(f"{source}: {broken[0]} holds NaN or infinity; the adapter is damaged, or its run diverged")
    return weights


def _home_of(folder: Folder, *names: str) -> str:
    """The local folder that has the first of these files. Given a Hub id, PEFT would choose a commit of its own."""
    if not (path := next(filter(None, map(folder.or_cache().find, names)), None)):
        raise QtrainError(f"{names[0]} is missing")
    return str(path.parent)


def _matching_weights(model: PeftModel, stored: dict[str, Tensor], source: str) -> dict[str, Tensor]:
    needed = get_peft_model_state_dict(model, save_embedding_layers=False)
    if any(map(_OF_ONE_EXPERT.search, stored.keys() - needed.keys())):
        with library_errors_as(f"{source} does not fit this model: PEFT cannot join its experts' factors"):
            stored = convert_peft_adapter_state_dict_for_transformers(model, model.active_peft_config, stored)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # PEFT warns where there are no embeddings to add
        allowed = get_peft_model_state_dict(model, save_embedding_layers=True)
    # With an adapted embedding or head, PEFT saves the base's packed tensors too. They belong to that base alone.
    stored = {name: tensor for name, tensor in stored.items() if tensor.is_floating_point() or name in needed}
    for name, tensor in stored.items():
        if name not in allowed:
            raise QtrainError(f"{source} does not fit this model, which has no place for {name}")
        if tensor.shape != allowed[name].shape:
            shapes = f"{list(tensor.shape)}, not {list(allowed[name].shape)}"
            raise QtrainError(f"{source} does not fit this model: {name} has shape {shapes}")
    if missing := [name for name in needed if name not in stored]:
        raise QtrainError(f"{source} does not fit this model: it lacks {missing[0]}")
    return stored
