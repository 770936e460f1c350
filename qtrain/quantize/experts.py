"""What each of a layer's experts is given, and the Hessian to round it by.

An expert may see few tokens or none, and a handful can outweigh all the rest, above all after the activation. Rounding
to fit those alone loses more on other text than rounding to the nearest does. So its Hessian is shrunk toward a prior.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qtrain.layers.experts.packed import in_order
from qtrain.layers.experts.stacks import projection_names, projection_shape, stacks_of
from qtrain.quantize.blockwise import BlockCall, Reached, Window
from qtrain.quantize.hessians import require_finite

_CHUNK = 4096  # tokens on the device at a time, and in the prior's sample

# Chosen on Granite's experts, where a prior four times as strong or as weak did about as well.
_PRIOR_TOKENS_PER_INPUT = 0.5
_IDENTITY_SHARE = 0.75  # of the prior. The layer's other tokens are only a little like an expert's own


class Routed:
    """All that the calibration brings to an experts module. It waits in the host's memory."""

    def __init__(self, call: BlockCall, experts: Any, windows: Sequence[Window]) -> None:
        self._experts, self._device = experts, call.device
        seen = []

        def keep(*given: Tensor) -> None:
            seen.append([tensor.cpu() for tensor in given])
            raise Reached

        with _watching(experts, keep):
            for window in windows:
                with contextlib.suppress(Reached):
                    call(window)
        self._x, self._choices, self._weights = map(torch.cat, zip(*seen, strict=True))
        self._sample = torch.randperm(len(self._x), generator=torch.Generator().manual_seed(0))[:_CHUNK]

    def hessian(self, projection: str, expert: int) -> Tensor:
        """At any scale. That of the last projection is for the first one's weights as they are now."""
        tokens, slots = (self._choices == expert).nonzero(as_tuple=True)
        weights = self._weights[tokens, slots].to(self._device, torch.float32)
        # An error in the expert's output reaches the layer's times the routing weight.
        chunks = zip(tokens.split(_CHUNK), weights[:, None].split(_CHUNK), strict=True)
        own = (self._inputs(projection, expert, chunk) * weight for chunk, weight in chunks)
        return shrunk_hessian(own, self._inputs(projection, expert, self._sample))

    def _inputs(self, projection: str, expert: int, tokens: Tensor) -> Tensor:
        """What the projection reads if these tokens go to the expert."""
        experts, x = self._experts, self._x[tokens].to(self._device, torch.float32)
        if projection == (first := projection_names(experts)[0]):
            return x
        weight: Any = stacks_of(experts, first)[0].dense
        bias = getattr(experts, f"{first}_bias")[expert].float() if experts.has_bias else None
        activate = experts._apply_gate if experts.has_gate else experts.act_fn
        return activate(F.linear(x, weight[expert].float(), bias))


def shrunk_hessian(own: Iterator[Tensor], others: Tensor) -> Tensor:
    """The Hessian of an expert's `own` rows, which come in chunks, plus a prior from `others` and the identity.

    Each part is scaled to a trace of the number of tokens that it counts for.
    """
    inputs = others.shape[1]
    hessian, energies = others.new_zeros(inputs, inputs), []
    for rows in own:
        hessian.addmm_(rows.T, rows)
        energies.append(rows.square().sum(1))
    require_finite(hessian)
    require_finite(prior := others.T @ others)

    # Rows of unequal size tell no more than a smaller number of equal ones would (Kish's effective sample size).
    shares = F.normalize(torch.cat(energies), p=1, dim=0, eps=torch.finfo(hessian.dtype).tiny)
    tokens = 1 / shares.square().sum().item() if shares.any() else 0
    _scale_trace(hessian, tokens).add_(_scale_trace(prior, (1 - _IDENTITY_SHARE) * _PRIOR_TOKENS_PER_INPUT * inputs))
    hessian.diagonal().add_(_IDENTITY_SHARE * _PRIOR_TOKENS_PER_INPUT)
    return hessian


@contextlib.contextmanager
def counting_tokens(modules: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """For each experts module, how many tokens each of its experts has been given since."""
    counts = [torch.zeros(projection_shape(experts, "down_proj")[0], dtype=torch.long) for experts in modules]

    def adding_to(count: Tensor) -> Callable[..., object]:
        return lambda _, choices, __: count.add_(choices.flatten().bincount(minlength=len(count)).cpu())

    with contextlib.ExitStack() as hooks:
        for experts, count in zip(modules, counts, strict=True):
            hooks.enter_context(_watching(experts, adding_to(count)))
        yield counts


def _watching(experts: nn.Module, note: Callable[..., object]) -> contextlib.AbstractContextManager[object]:
    """`note` gets the tokens, their experts and their weights."""

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        note(*in_order(args, kwargs))

    return experts.register_forward_pre_hook(hook, with_kwargs=True)


def _scale_trace(matrix: Tensor, trace: float) -> Tensor:
    """In place. Zeros stay zeros."""
    return matrix.div_(matrix.trace().clamp(min=torch.finfo(matrix.dtype).tiny)).mul_(trace)
