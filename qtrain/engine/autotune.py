"""`compute="auto"`: now and then tries a batch, and takes the fastest mix that keeps its gradient."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch.distributed import ReduceOp

from qtrain.distributed.agreement import over_ranks
from qtrain.engine.speedup import int8_speedup
from qtrain.engine.trial import NoChain, Trial, trained, while_whole
from qtrain.fused.mix import EXACT, INT8, Mix, Site
from qtrain.fused.model_pass import Pass
from qtrain.fused.state import ModelState, layer_state
from qtrain.layers.experts.share import alone
from qtrain_kernels.cross_entropy import IGNORED
from qtrain_kernels.runtime import gpu_info, triton_version

LEAST_COSINE = 0.98  # training runs lose nothing measurable here, and begin to at 0.96: see docs/performance.md
# The passes before which it tries; then as often as the last. The gradient shrinks fastest at the start.
TRIALS = (0, 64, 256, 512)
_AIM = 0.8  # of the error that is allowed, since harms only estimate it
_MOST_GUESSES = 3  # before the last resort, which rounds no forward matmul
_LEAST_CAPABILITY = {"int8": (8, 0), "fp8": (8, 9)}


def why_not_compute(compute: str, device: torch.device) -> str | None:
    if not (least := _LEAST_CAPABILITY.get(compute)) or device.type != "cuda":
        return None
    if (capability := gpu_info(device).capability) < least:
        own = "is not NVIDIA's" if torch.version.hip else "has {}.{}".format(*capability)
        return "{} needs compute capability {}.{}, and this GPU {}".format(compute, *least, own)
    if gpu_info(device).has_tensor_memory and triton_version() < (3, 8):  # where high ranks overflow it
        return f"{compute} needs Triton 3.8 or later on this GPU"
    return None


@dataclass
class Tuner:
    """What `auto` has found so far. It is the same on every rank, and a resumed run takes it up."""

    mix: Mix = EXACT
    passes: int = 0
    is_due: bool = True
    speedup: float | None = None  # timed once, or a resumed run might choose otherwise; 0 where 8 bits cannot run

    @property
    def has_given_up(self) -> bool:
        return self.speedup is not None and self.speedup <= 1

    def count_pass(self) -> None:
        self.passes += 1
        self.is_due |= self.passes in TRIALS or self.passes % TRIALS[-1] == 0

    def tune(self, run: Pass, decode: Callable[[], Any]) -> str | None:
        """Choose a mix, and say which and why. Return None if no rank has a gradient to try. Every rank must call this.

        `decode` runs the decoder within `run`, which is ours to change.
        """
        assert run.targets is not None
        model, parts = run.state.model, run.state.parts
        count = (run.targets != IGNORED).sum().to(model.device)
        reason = why_not_compute("int8", model.device)
        facts = count.new_tensor([bool(trained(model)), any(map(trained, parts.layers)), bool(reason)])
        has_targets, is_trained, are_layers_trained, is_refused = over_ranks(torch.cat([count[None], facts]))
        if not (has_targets and is_trained):  # nothing is, for a while, under `disable_adapter()`
            return None

        self.is_due = False
        if not are_layers_trained:
            return self._give_up("no layer is trained")
        if is_refused:
            return self._give_up(reason or "another rank's GPU has no 8-bit matmuls")
        try:
            cosine = (trial := Trial(run, decode, count)).cosine(INT8)
        except NoChain:
            return self._give_up(
                "this model's layers are no simple chain, so 8 bits were not tried; compute int8 takes them"
            )
        finding = f"the int8 gradient's cosine with the exact one is {cosine:.4f}"
        if self.speedup is None:
            with alone():  # ranks repeat the timed work unequally often
                speedup = while_whole(parts.layer_list[0], count, partial(int8_speedup, run, run.own_targets.numel()))
            self.speedup = over_ranks(torch.tensor(speedup, dtype=torch.float32, device=model.device), ReduceOp.MIN)
            pace = f"run an MLP at {self.speedup:.2f} times the speed" if self.speedup else "are fast only on a GPU"
            finding += f", and 8 bits {pace}"
        if self.has_given_up:
            return self._give_up(finding)

        sizes = _sizes(run.state)
        self.mix, own_cosine = _fastest_mix(trial, cosine, sizes)
        if self.mix.exact_forwards:
            return f"mixed: {finding}. With {_in_words(self.mix, sizes)}, it is {own_cosine:.4f}"
        return f"{self.mix.mode}: {finding}"

    def _give_up(self, reason: str) -> str:
        self.mix, self.speedup = EXACT, 0.0
        return f"exact: {reason}"

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"mix": (self.mix.mode, sorted(self.mix.exact_forwards))}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        mode, sites = state["mix"]
        return replace(cls(**state), mix=Mix(mode, frozenset(sites)))


def _fastest_mix(trial: Trial, int8_cosine: float, sizes: dict[Site, int]) -> tuple[Mix, float]:
    """With its cosine. Forward matmuls become exact, those first that harm most for their size."""
    if int8_cosine >= LEAST_COSINE:
        return INT8, int8_cosine
    if math.isnan(int8_cosine):
        return EXACT, 1.0

    harms, cosine = trial.harms(list(sizes)), int8_cosine
    rounded = sorted(sizes, key=lambda site: harms[site] / sizes[site])
    for guess in itertools.count():
        # Independent errors add up in one less the cosine.
        sums = list(itertools.accumulate(harms[site] for site in rounded))
        allowed = sums[-1] * _AIM * (1 - LEAST_COSINE) / (1 - cosine) if guess < _MOST_GUESSES else 0
        rounded = [site for site, total in zip(rounded, sums, strict=True) if total < allowed]
        mix = Mix("int8", frozenset(sizes).difference(rounded))
        if (cosine := trial.cosine(mix)) >= LEAST_COSINE:
            return mix, cosine
        if not rounded:  # not even the backward pass alone
            break
    return EXACT, 1.0


def _sizes(state: ModelState) -> dict[Site, int]:
    """Each site's multiply-adds for a token, in either pass."""
    return {
        (layer.index, name): matmul.multiply_adds
        for layer in map(layer_state, state.parts.layers)
        for name, matmul in sorted(layer.matmuls.items())
    }


def _in_words(mix: Mix, sizes: dict[Site, int]) -> str:
    share = 1 - sum(sizes[site] for site in mix.exact_forwards) / (2 * sum(sizes.values()))
    layers: dict[str, list[int]] = {}
    for index, name in sorted(mix.exact_forwards):
        layers.setdefault(name, []).append(index)
    where = "; ".join(f"{name} in layers {_spans(indices)}" for name, indices in layers.items())
    return f"{share:.0%} of the multiply-adds in 8 bits, and exact forward matmuls for {where}"


def _spans(numbers: list[int]) -> str:
    runs = ([number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
