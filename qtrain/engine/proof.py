"""Proves a fusion on a stand-in: against transformers' own code, on small batches, outputs and gradients alike."""

import contextlib
import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from qtrain.engine.comparison import Differs, Outcome, compare, failure
from qtrain.engine.specimen import Specimen
from qtrain.engine.split_proof import why_not_split
from qtrain.errors import QtrainError
from qtrain.fused import llama
from qtrain.fused.attention import Attention
from qtrain.fused.by_document import ByDocument
from qtrain.fused.causal_lm import visit_layers
from qtrain.fused.checks import known_obstacle_to_splitting, names_read_by, settings_of
from qtrain.fused.leaf import is_close, wide_values
from qtrain.fused.sharing import is_random
from qtrain.fused.state import Fusion, LayerKind, ModelState
from qtrain.fused.stock import Snapshot, has_hooks
from qtrain.layers.experts.stacks import QuantStack
from qtrain.model_parts import ModelParts, is_classifier, unwrapped
from qtrain.ops.chunked_loss import LogitTransform
from qtrain_kernels.cross_entropy import IGNORED
from qtrain_kernels.runtime import references_only

_ROWS = ((5, 12), (9, 8))  # their documents' lengths
_MASK_SETTINGS = ("sliding_window", "layer_types", "attention_chunk_size")
_NOT_IN_A_STAND_IN = ("_name_or_path", "quantization_config", "dtype")
_MAY_CHANGE = ("vocab_size", "_id", "training", "return_dict")  # of the settings that the model's forward reads
_OF_ROUTERS = ("router", "aux_loss")  # whose loss the stock forward still adds
_UNTRIED = "untried"

Verdict = TypeVar("Verdict")

_verdicts: dict[Any, Any] = {}


def prove(model: nn.Module) -> Fusion:
    """What may be fused in it. Raises `QtrainError` if not even its layers can be taken over."""
    parts = ModelParts.of(model)
    return _once("fusion", parts.model, lambda: _Proof(parts).fusion())


def _prove_split(state: ModelState) -> str | None:
    return known_obstacle_to_splitting(state) or _once("split", state.model, lambda: why_not_split(state))


def _once(claim: str, model: Any, proof: Callable[[], Verdict]) -> Verdict:
    """For all models that are alike."""

    def aside() -> Verdict:
        with _leaving_no_trace(model):
            return proof()

    config = json.dumps(model.config.to_dict() | dict.fromkeys(_NOT_IN_A_STAND_IN), sort_keys=True, default=str)
    key = claim, config, has_hooks(nn.Identity()), *_description(model)
    if key not in _verdicts:
        with ThreadPoolExecutor(1) as thread:  # which has none of the caller's modes, such as autocast
            _verdicts[key] = thread.submit(aside).result()
    return _verdicts[key]


class _Proof:
    def __init__(self, parts: ModelParts) -> None:
        self._settings, self._is_loss_stock = settings_of(parts), _has_stock_loss(parts.model)
        words = torch.randint(3, min(256, parts.decoder.config.vocab_size), (len(_ROWS), sum(_ROWS[0])))
        words[1, :6], words[1, 9:12] = words[0, 5:11], words[0, 5:8]  # three of the documents begin alike
        mask = torch.ones_like(words)
        mask[0, :3] = mask[1, -2:] = 0
        positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in _ROWS])
        self._padded, self._packed = (
            {"input_ids": words, "attention_mask": mask},
            {"input_ids": words, "position_ids": positions},
        )
        if reason := failure(lambda: self._run_stock(parts.model)):
            raise QtrainError(f"its own forward {reason}")

    def _run_stock(self, model: nn.Module) -> None:
        self._specimen = Specimen(model, self._padded)
        self._parts, self._recognized = self._specimen.parts, self._specimen.recognized
        self._expected_padded = self._specimen.outcome(self._padded, self._padded["attention_mask"] != 0)

        documents = self._packed["input_ids"].flatten().split([length for row in _ROWS for length in row])
        rows = nn.utils.rnn.pad_sequence(list(documents), batch_first=True, padding_value=1)
        self._expected_packed = self._specimen.outcome({"input_ids": rows}, rows != 1)
        self._logits, self._shifts_labels = LogitTransform(), True
        self._why_not_loss = failure(self._recognize_loss) if self._is_loss_stock else "is a custom loss_function"

    def fusion(self) -> Fusion:
        read = names_read_by(self._parts.model)
        numbers = [name for name in read if isinstance(self._settings.get(name, ""), int | float | None)]
        names = [name for name in numbers if not (name.endswith(_MAY_CHANGE) or any(w in name for w in _OF_ROUTERS))]
        fusion = Fusion(
            self._recognized.kinds,
            self._recognized.around_layers,
            self._recognized.position_tables,
            self._logits,
            self._shifts_labels,
            why_not_attention=_UNTRIED,
            why_not_packed_by_masks=None,
            why_not_loss=None,
            prove_split=_prove_split,
            mask_settings={name: _copied(self._settings.get(name)) for name in _MASK_SETTINGS},
            loss_settings={name: self._settings.get(name) for name in (*names, "_loss_function", "loss_type")},
        )
        fusion = self._with_packing(self._with_proved_leaves(fusion))
        engine = self._specimen.install(fusion)  # the memory plan and autotuning call the decoder
        if reason := failure(
            lambda: visit_layers(engine, lambda _, call, x: call(x), input_ids=self._packed["input_ids"])
        ):
            raise QtrainError(f"its decoder on its own {reason}")
        whole = fusion._replace(kinds=tuple(map(self._as_llama, fusion.kinds)))
        if not fusion.why_not_attention and whole.kinds != fusion.kinds and not self._why_not_packed(whole):
            fusion = whole
        if not (fusion.why_not_attention or self._why_not_padded(flat := fusion._replace(drops_padding=True))):
            fusion = flat._replace(shares_prefixes=self._shares_prefixes(flat))
        reason = self._why_not_loss or failure(lambda: self._check_loss(fusion))
        return fusion._replace(why_not_loss=reason and f"a loss that {reason}")

    def _with_proved_leaves(self, fusion: Fusion) -> Fusion:
        """All of them, or else each that passes together with those before it."""
        if not self._why_not_padded(fusion):
            return fusion
        kinds = [kind._replace(leaves={}) for kind in fusion.kinds]
        if reason := self._why_not_padded(fusion._replace(kinds=tuple(kinds))):
            raise QtrainError(f"a recomputed layer {reason}")
        for index, kind in enumerate(fusion.kinds):
            for path, leaf in kind.leaves.items():
                before = kinds[index]
                kinds[index] = before._replace(leaves={**before.leaves, path: leaf})
                if reason := self._why_not_padded(fusion._replace(kinds=tuple(kinds))):
                    kinds[index] = before._replace(unfused={**before.unfused, path: f"a fused {leaf.name} {reason}"})
        return fusion._replace(kinds=tuple(kinds))

    def _with_packing(self, fusion: Fusion) -> Fusion:
        """As it is, or else with its recurrent modules a document at a time, or else with its attention too."""
        tried: list[Fusion] = []
        for is_chosen in (lambda mixer: False, lambda mixer: not mixer.reads_mask, lambda mixer: True):
            kinds = tuple(
                kind._replace(leaves={**kind.leaves, **{p: m for p, m in mixers.items() if is_chosen(m)}})
                for kind, mixers in zip(fusion.kinds, self._recognized.mixers, strict=True)
            )
            if not tried or kinds != tried[-1].kinds:
                tried.append(last := self._with_verdicts(fusion._replace(kinds=kinds)))
                if not (last.why_not_attention and last.why_not_packed_by_masks):
                    return last
        return tried[0]

    def _with_verdicts(self, fusion: Fusion) -> Fusion:
        """On packed rows with our attention, and with transformers' masks."""
        leaves = [leaf for kind in fusion.kinds for leaf in kind.leaves.values()]
        ours = fusion._replace(why_not_attention=None)
        why_not_attention: str | None = "attention dropout"
        if not any(isinstance(leaf, Attention) and leaf.has_dropout for leaf in leaves):
            reason = self._why_not_padded(ours) or self._why_not_packed(ours)
            why_not_attention = reason and f"a model that without its masks {reason}"
        reason = self._why_not_packed(fusion)
        by_masks = reason and f"a model that on packed rows {reason}"
        return fusion._replace(why_not_attention=why_not_attention, why_not_packed_by_masks=by_masks)

    def _shares_prefixes(self, fusion: Fusion) -> bool:
        """A module that takes a document at a time would need each whole."""
        is_by_document = any(isinstance(leaf, ByDocument) for kind in fusion.kinds for leaf in kind.leaves.values())
        if is_by_document or is_random(self._parts.decoder):  # and so the stand-in would share nothing
            return False
        return not self._why_not_packed(fusion._replace(shares_prefixes=True))

    def _as_llama(self, kind: LayerKind) -> LayerKind:
        layer = self._parts.layers[kind.indices[0]]
        needed = {path for path, _ in layer.named_modules() if path.endswith(("norm", "proj", "self_attn", "mlp"))}
        return kind._replace(is_llama=type(layer).__name__ in llama.LAYERS and needed == kind.leaves.keys())

    def _why_not_padded(self, fusion: Fusion) -> str | None:
        return self._why_not(fusion, self._padded, self._padded["attention_mask"] != 0, self._expected_padded)

    def _why_not_packed(self, fusion: Fusion) -> str | None:
        return self._why_not(fusion, self._packed, self._packed["input_ids"] > 0, self._expected_packed)

    def _why_not(self, fusion: Fusion, inputs: dict[str, Tensor], real: Tensor, expected: Outcome) -> str | None:
        self._specimen.install(fusion)
        return failure(lambda: compare(self._specimen.outcome(inputs, real), expected))

    @property
    def _labelled(self) -> dict[str, Any]:
        """It ends in padding that has a label, which some families' losses leave out."""
        inputs = {name: tensor[1:, -7:-1] for name, tensor in self._padded.items()}
        return inputs | {"labels": inputs["input_ids"].index_fill(1, torch.tensor(2), IGNORED), "use_cache": False}

    def _recognize_loss(self) -> None:
        inputs, small, large = self._labelled, 2.0**-10, 2.0**30
        scores = wide_values(*inputs["labels"].shape, self._parts.head.out_features)
        scores[0, -1, :2] = torch.tensor([small, large])  # where nothing is predicted
        with self._parts.head.register_forward_hook(lambda *_: scores.clone()), torch.no_grad():
            output = self._parts.model(**inputs)
        slope, bound = (float(f"{value:.6g}") for value in (output.logits[0, -1, 0] / small, output.logits[0, -1, 1]))
        self._logits = LogitTransform(slope, bound if bound < slope * large / 2 else None)
        logits = self._logits(scores)
        if not is_close(output.logits, logits):
            raise Differs("changes the logits by more than a scale and a cap")
        if is_close(output.loss, F.cross_entropy(output.logits[0], inputs["labels"][0])):
            self._shifts_labels = False
        if not is_close(output.loss, F.cross_entropy(logits[0, :-1], inputs["labels"][0, 1:])):
            raise Differs("is not the next token's cross entropy")
        self._expected_loss = self._loss_outcome()

    def _check_loss(self, fusion: Fusion) -> None:
        self._specimen.install(fusion)
        compare(self._loss_outcome(), self._expected_loss)

    def _loss_outcome(self) -> Outcome:
        loss = self._parts.model(**self._labelled).loss
        return {"loss": loss.detach()} | self._specimen.gradients(loss)


def _has_stock_loss(model: Any) -> bool:
    return not is_classifier(model) and model.loss_function is ForCausalLMLoss


def _copied(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value


def _description(module: nn.Module) -> Iterator[Any]:
    """All that a proof depends on besides the config. Linears and embeddings are replaced, whatever they are."""
    if isinstance(module := unwrapped(module), nn.Linear | nn.Embedding):
        yield tuple(module.weight.shape), getattr(module, "bias", None) is None
        return
    if isinstance(module, QuantStack):
        return
    kind, settings = Snapshot.of(module)
    yield kind, kind.forward, vars(module).get("_loss_function"), *settings.items()
    for name, child in module.named_children():
        yield name
        yield from _description(child)


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for mode in (torch.random.fork_rng([]), references_only(), warnings.catch_warnings(action="ignore")):
            stack.enter_context(mode)
        warnings.filterwarnings("error", "This training call")  # a pass that stepped aside has proved nothing
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity_error()
        torch.default_generator.manual_seed(0)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        # Or `set_float32_matmul_precision` could have it round to 16 bits.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        stack.enter_context(without_kernel_packages({type(module).__module__ for module in model.modules()}))
        yield


@contextlib.contextmanager
def without_kernel_packages(homes: Iterable[str]) -> Iterator[None]:
    """In these Python modules. With one installed, such as fla, transformers 5.17 calls it even on the CPU."""
    with contextlib.ExitStack() as stack:
        for home in filter(None, map(sys.modules.get, homes)):
            for name, value in list(vars(home).items()):
                if inspect.isfunction(value) and "torch_function" in value.__code__.co_freevars:
                    stack.enter_context(mock.patch.object(home, name, inspect.unwrap(value)))
        yield
