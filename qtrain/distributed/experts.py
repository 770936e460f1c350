"""Expert parallelism: each rank of a group holds a share of every layer's experts, and of their adapters."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from qtrain.attachments import attach
from qtrain.distributed.agreement import largest_of, require_same
from qtrain.distributed.dispatch import dispatch
from qtrain.distributed.exchange import Exchange, size_of
from qtrain.distributed.replicas import average_gradients
from qtrain.errors import QtrainError
from qtrain.layers.experts.packed import PassingFactors, require_packed
from qtrain.layers.experts.share import Experts, Share, held_shares, keep_share, share_of
from qtrain.layers.experts.stacks import projection_shape

Model = TypeVar("Model", bound=nn.Module)

_CODECS = ("fp8", "int8", "none")
_MOST_DRIFT = 1e-5  # unlike GPUs may round an update differently


def enable_expert_parallel(model: Model, size: int | None = None, codec: str = "fp8") -> Model:
    """Share the packed experts and their adapters among `size` consecutive ranks. Changes `model` in place.

    Every rank must call this, after PEFT and before DDP, on the module that DDP will wrap. Ranks take batches of their
    own, but must make the same passes. An expert's gradient is the mean over all ranks' losses, as DDP's are. Clip with
    `clip_grad_norm_` and save with `whole_state_dict`, both from this package.

    Args:
        model: a model whose experts are packed. If `load` was given `expert_parallel`, it holds only its share already.
        size: ranks in a group, which must divide their number; by default as it was loaded, or else all.
        codec: for tokens and their gradients while training: "fp8", "int8" or "none". Evaluation uses "none".
    """
    world, held = size_of(None), next(map(share_of, held_shares(model).values()), None)
    size = (held.size if held else world) if size is None else size
    require_same({"the size": size, "the codec": codec}, near=next(model.parameters(), None))
    if codec not in _CODECS:
        raise QtrainError(f"codec is {codec!r}, but must be 'fp8', 'int8' or 'none'")
    share = Share.of_this_rank(size)
    if held and held.size != size:
        raise QtrainError(f"size is {size}, but the model holds one of {held.size} shares of its experts")
    require_packed(model)
    if not held:
        keep_share(model, share)

    group = held.dispatch if held and held.dispatch else ExpertGroup(share)
    group.exchange.codec = codec
    for experts in held_shares(model).values():
        attach(experts, share._replace(dispatch=group))
        experts.down_proj.fill_(group.mark)
    group.adopt(model)
    own = own_parameters(model)
    group.witnesses = [weight for weight in model.parameters() if weight.requires_grad and weight not in own][-1:]
    leave_out_of_ddp(model, [name for name, weight in model.named_parameters() if weight in own])
    return model


def expert_group_of(model: nn.Module) -> "ExpertGroup | None":
    return next((share.dispatch for module in model.modules() if (share := share_of(module))), None)


def own_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those that differ among a group's ranks: the experts' weights and their adapters. No wrapper may touch them."""
    modules = [*held_shares(model).values(), *_wrappers_of_shares(model)]
    return {weight for module in modules for weight in module.parameters()}


def leave_out_of_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """Besides any that are left out already."""
    names = {*names, *vars(model).get("_ddp_params_and_buffers_to_ignore", ())}
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(names))


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """As torch's, but by the norm of the whole model's gradient, which it returns. Every rank must call this."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return clip(weights, max_norm, expert_group_of(model))


def clip(weights: list[nn.Parameter], max_norm: float, group: "ExpertGroup | None") -> Tensor:
    if not group:
        return nn.utils.clip_grad_norm_(weights, max_norm)

    def square(is_shared: bool) -> Tensor:
        grads = [x.grad for x in weights if x.grad is not None and (x in group.factors) == is_shared]
        return nn.utils.get_total_norm(grads).to(weights[0].device).square()

    dist.all_reduce(shared := square(True), group=group.exchange.group)
    nn.utils.clip_grads_with_norm_(weights, max_norm, norm := (shared + square(False)).sqrt())
    return norm


def whole_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """For `save_pretrained(state_dict=...)`, with every expert's adapter. Every rank must call this."""
    group, weights = expert_group_of(model), model.named_parameters()
    whole = {
        name: group.whole(x, x.detach()).cpu() if group and x in group.factors else x.detach() for name, x in weights
    }
    return dict(model.named_buffers()) | whole


class _Layout(NamedTuple):
    """Along one axis a factor runs through all the experts: in A once, and in B once for each rank of the adapter."""

    axis: int
    runs: int


class ExpertGroup:
    """One rank's side of a group. Its replicas are the ranks of other groups that hold the same share."""

    def __init__(self, share: Share) -> None:
        group, world = dist.new_subgroups(share.size)[0], size_of(None)
        replicas = [list(range(first, world, share.size)) for first in range(share.size)]
        self._replicas = dist.new_subgroups_by_enumeration(replicas)[0] if world > share.size else None
        self.share, self.mark = share, share.number % 256
        self.exchange, self._exact = Exchange(group, "none"), Exchange(group, "none")
        self.factors: dict[Tensor, _Layout] = {}  # of its experts' adapters
        self.witnesses: list[nn.Parameter] = []  # of the trained weights that all ranks hold, and must keep alike
        self._is_reducing, self._last_task = True, -1

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """For the copy's own weights, over the same process groups."""
        memo[id(self)] = twin = copy.copy(self)
        twin.factors, twin.witnesses, twin._first = copy.deepcopy((self.factors, self.witnesses, self._first), memo)
        for weight in twin.factors:
            twin._watch(weight)
        return twin

    def __call__(self, experts: Any, forward: Experts, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        if (experts.down_proj != self.mark).any():
            raise QtrainError(
                "a wrapper has mixed up the ranks' experts; wrap only with DDP, and only the very module that "
                "enable_expert_parallel was given"
            )
        if experts is self._first and torch.is_grad_enabled():
            self._require_no_drift(x.device)
        exchange = self.exchange if experts.training or torch.is_grad_enabled() else self._exact
        return dispatch(exchange, projection_shape(experts, "down_proj")[0], forward, x, choices, weights)

    @torch.no_grad()
    def adopt(self, model: nn.Module) -> None:
        """Cut the adapters that are still whole down to this share."""
        self._first = next(iter(held_shares(model).values()))
        for wrapper in _wrappers_of_shares(model):
            for name, rank in wrapper.r.items():
                if (A := wrapper.lora_A[name]).weight not in self.factors:
                    self._adopt(A, _Layout(axis=0, runs=1))
                    self._adopt(wrapper.lora_B[name], _Layout(axis=1, runs=rank))

    def part(self, weight: Tensor, whole: Tensor) -> Tensor:
        """Of any parameter's values or moments."""
        if not (layout := self.factors.get(weight)):
            return whole
        shares = whole.unflatten(layout.axis, (layout.runs, self.share.size, -1))
        return shares.select(layout.axis + 1, self.share.number).flatten(layout.axis, layout.axis + 1).clone()

    def whole(self, weight: Tensor, part: Tensor) -> Tensor:
        """The reverse. Every rank of the group must call this."""
        if not (layout := self.factors.get(weight)):
            return part
        own = part.unflatten(layout.axis, (layout.runs, -1)).contiguous()
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(self.share.size)], own, self.exchange.group)
        return torch.cat(parts, layout.axis + 1).flatten(layout.axis, layout.axis + 1)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: the replicas average their gradients only in the first backward pass after this."""
        self._is_reducing = False
        try:
            yield
        finally:
            self._is_reducing = True

    def _require_no_drift(self, device: torch.device) -> None:
        size = sum(float(weight.detach().abs().sum(dtype=torch.float32)) for weight in self.witnesses)
        most, negated_least = largest_of([size, -size], device, self.exchange.group)
        if most + negated_least > _MOST_DRIFT * most:
            raise QtrainError(
                "the adapters that all ranks hold have drifted apart. Wrap the model in DDP, clip only with "
                "qtrain.distributed.clip_grad_norm_, and use no loss scaler: torch's see only one rank's experts"
            )

    def _adopt(self, factor: Any, layout: _Layout) -> None:
        self.factors[weight := factor.weight] = layout
        weight.data, weight.grad = self.part(weight, weight.data), None
        factor.out_features, factor.in_features = weight.shape
        factor.register_state_dict_pre_hook(_refuse_to_save)
        if self._replicas:  # they start alike, as DDP sees to for the rest
            sent = weight.cuda() if dist.get_backend() == "nccl" and not weight.is_cuda else weight
            dist.broadcast(sent.data, dist.get_global_rank(self._replicas, 0), self._replicas)
            weight.copy_(sent)
        self._watch(weight)

    def _watch(self, weight: Tensor) -> None:
        is_trained = weight.requires_grad  # torch hooks only those that are, and `set_adapter` may change that
        weight.requires_grad_().register_post_accumulate_grad_hook(self._average_at_the_end)
        weight.requires_grad_(is_trained)

    def _average_at_the_end(self, _: Tensor) -> None:
        """Of the backward pass, since replicas may finish their gradients in different orders."""
        if self._replicas and self._is_reducing and (task := torch._C._current_graph_task_id()) != self._last_task:
            self._last_task = task
            torch.autograd.Variable._execution_engine.queue_callback(
                partial(average_gradients, self.factors, self._replicas)
            )


def _wrappers_of_shares(model: nn.Module) -> list[Any]:
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, PassingFactors)]
    return [wrapper for wrapper in wrappers if share_of(wrapper.get_base_layer())]


def _refuse_to_save(*_: Any) -> NoReturn:
    raise QtrainError(
        "this rank has only its own experts' adapters. To save, let every rank call "
        "qtrain.distributed.whole_state_dict(model), and give the result to save_pretrained as state_dict. Load "
        "adapters before enable_expert_parallel"
    )
