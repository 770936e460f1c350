"""Proves that a model's rows may be split: two simulated ranks must give what one process gives with whole rows."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qtrain.distributed.sequence import SequenceGroup
from qtrain.engine.comparison import Outcome, compare, failure
from qtrain.engine.simulated_ranks import on_simulated_ranks
from qtrain.engine.specimen import Specimen
from qtrain.fused.checks import settings_of
from qtrain.fused.state import ModelState
from qtrain_kernels.cross_entropy import IGNORED
from qtrain_kernels.sizes import ceil_div

_RANKS = 2
_ROWS = ((7, 18), (14, 11))  # their documents' lengths: two span the cut, one of them by a single token
_LENGTH = sum(_ROWS[0])
_PART = ceil_div(_LENGTH, _RANKS)  # which no count of heads or experts is likely to equal
_FAR = 2**20  # past the positions at which RoPE or the queries begin to be scaled

Case = Callable[[Specimen], Outcome]


def why_not_split(state: ModelState) -> str | None:
    counts = [_Miscounting() for _ in range(_RANKS)]
    if not (reason := failure(lambda: _check(state, counts))):
        return None
    habit = "numbers its tokens without position_ids, and " if any(each.has_counted for each in counts) else ""
    return f"a model that {habit}on split rows {reason}"


def _check(state: ModelState, counts: list["_Miscounting"]) -> None:
    words = torch.randint(3, min(256, state.parts.decoder.config.vocab_size), (len(_ROWS), _LENGTH))
    specimens, engines = [], []
    for _ in range(_RANKS):
        with torch.random.fork_rng([]):
            specimens.append(Specimen(state.model, {"input_ids": words}))
        engines.append(specimens[-1].install(state.fusion._replace(drops_padding=False)))

    cases, expected = zip(*(_first_to_run(each, specimens[0]) for each in _cases(state, words)), strict=True)

    def as_rank(group: SequenceGroup) -> list[Outcome]:
        engines[group.rank].sequence_group = group
        with counts[group.rank]:
            return [case(specimens[group.rank]) for case in cases]

    for whole, *parts in zip(expected, *on_simulated_ranks(_RANKS, as_rank), strict=True):
        compare({name: torch.as_tensor(sum(part.get(name, 0) for part in parts) / _RANKS) for name in whole}, whole)


def _cases(state: ModelState, words: Tensor) -> Iterator[list[Case]]:
    """Packed rows, and padded ones with their losses. Each comes in its variants, the hardest first."""
    near = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in _ROWS])
    far = near.clone()
    far[0, : _ROWS[0][0]] *= _FAR  # on the first rank alone, so the other differs if anything goes by the last position
    yield [partial(_packed, words, positions) for positions in (far, near)]  # a learned table has no far rows

    mask = torch.ones_like(words)
    mask[0, :3] = mask[1, -2:] = 0
    padded = {"input_ids": words, "attention_mask": mask, "labels": words.masked_fill(mask == 0, IGNORED)}
    plain, routed = partial(_loss, padded), partial(_loss, {**padded, "output_router_logits": True})
    yield [routed, plain] if "output_router_logits" in settings_of(state.parts) else [plain]  # it may have no routers


def _first_to_run(variants: list[Case], specimen: Specimen) -> tuple[Case, Outcome]:
    """With its outcome. What a model cannot do on whole rows needs no proof."""
    for case in variants[:-1]:
        with contextlib.suppress(Exception):
            return case, case(specimen)
    return variants[-1], variants[-1](specimen)


def _packed(words: Tensor, positions: Tensor, specimen: Specimen) -> Outcome:
    return specimen.outcome({"input_ids": words, "position_ids": positions}, words > 0)


def _loss(inputs: dict[str, Any], specimen: Specimen) -> Outcome:
    """The routers' loss counts in full, since its usual weight would hide an error."""
    output = specimen.parts.model(**inputs, use_cache=False)
    losses = {name: loss for name, loss in output.items() if name.endswith("loss") and torch.is_tensor(loss) and loss}
    gradients = specimen.gradients(torch.stack([*losses.values()]).sum())
    return {name: loss.detach() for name, loss in losses.items()} | gradients


class _Miscounting(TorchFunctionMode):
    """Code that numbers a part's tokens from 0 is wrong, but may show it only on long rows. Here it shows at once."""

    has_counted = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.arange or len(result) != _PART:
            return result
        self.has_counted = True
        return result + _FAR
