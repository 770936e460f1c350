"""What the trainer asks of a way to spread a model over the ranks, and what those ways share."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from qtrain.distributed.agreement import from_every_rank
from qtrain.distributed.experts import clip, expert_group_of
from qtrain.distributed.replicas import average_gradients
from qtrain.engine.free_memory import room_on_gpu, room_on_host

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]

MOMENTS = ("exp_avg", "exp_avg_sq")  # in AdamW's state, each shaped as its parameter
MOST_REPLICATED = 1 / 16  # of a device's memory


class Strategy:
    """Call `suited_to`, `place` and then `wrap`, then for each update `backward` on every batch and `update`.

    Every rank must make the same calls. Weights and optimizer states come and go whole, as one process has them.
    """

    name: str
    shards_base = False
    has_hooks = False  # that gather or shard, and without which no pass can run

    model: nn.Module
    optimizer: torch.optim.Optimizer
    trained: dict[str, nn.Parameter]

    def __init__(self, accelerator: Accelerator, max_grad_norm: float) -> None:
        self.accelerator, self.max_grad_norm = accelerator, max_grad_norm
        self._replicated: list[Tensor] = []  # trained weights that the wrapper does not know of

    @property
    def shards(self) -> int:
        """Of one copy of the base."""
        return self.accelerator.num_processes if self.shards_base else 1

    def suited_to(self, model: nn.Module) -> "Strategy":
        """The strategy to go on with, now that the adapters are known."""
        return self

    def place(self, model: nn.Module) -> int:
        """A strategy that shards the base moves this rank's share to its device; a whole one is the caller's to move.

        Return the most bytes that gathering weights will add.
        """
        return 0

    def wrap(self, model: nn.Module, make_optimizer: MakeOptimizer) -> None:
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.optimizer = make_optimizer(list(self.trained.values()))
        self._experts = expert_group_of(model)
        self.model = self._prepare(model)

    def backward(self, loss_of: Callable[[nn.Module], Tensor], is_last: bool) -> Tensor:
        """Add the mean over ranks of the gradient of `loss_of(model)`, and return this rank's loss."""
        with contextlib.ExitStack() as unsynced:
            if not is_last:
                unsynced.enter_context(self.accelerator.no_sync(self.model))
                unsynced.enter_context(self._experts.no_sync() if self._experts else contextlib.nullcontext())
            self.accelerator.backward(loss := loss_of(self.model))
        return loss.detach()

    def update(self, loss: Tensor) -> Tensor:
        """Clip the gradient and apply it, unless it or `loss` is not finite. Return its norm."""
        average_gradients(self._replicated)
        if scaler := self.accelerator.scaler:
            self._share_overflow()
            scaler.unscale_(self.optimizer)
        norm = self._whole(clip(list(self.trained.values()), self.max_grad_norm or math.inf, self._experts))
        if scaler:
            scaler.step(self.optimizer)
            scaler.update()
        else:
            # A fused optimizer skips the update on this flag, with no need for the host to read it.
            self.optimizer.found_inf = (~(loss + norm).isfinite()).float()  # type: ignore[attr-defined]
            self.optimizer.step()
        return norm

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def gather(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The trained weights and the optimizer's state: copies on the first rank's host, and shapes on the others."""
        gathered = self._weights(), self._optimizer_state()
        if self.accelerator.device.type == "cuda":
            torch.cuda.synchronize(self.accelerator.device)
        return gathered

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        weights = list(self.trained.values())
        for index, moments in state["state"].items():
            moments |= {key: self._part(weights[index], moments[key]) for key in MOMENTS}
        self.optimizer.load_state_dict(state)

    def close(self) -> None:
        """If DDP outlives the process group, its destructor waits for gloo's threads and holds the GIL they need."""
        del self.model, self.optimizer
        self.accelerator.free_memory()

    def _prepare(self, model: nn.Module) -> nn.Module:
        """Autocast, and no wrapper of Accelerate's."""
        return self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    def _weights(self) -> dict[str, Tensor]:
        return {name: self._copy(self._whole_of(weight, weight.detach())) for name, weight in self.trained.items()}

    def _optimizer_state(self) -> dict[str, Any]:
        state, weights = self.optimizer.state_dict(), list(self.trained.values())
        state["state"] = {
            index: {key: self._copy(self._whole_of(weights[index], value)) for key, value in moments.items()}
            for index, moments in state["state"].items()
        }
        return state

    def _copy(self, tensor: Tensor) -> Tensor:
        """From a GPU it goes to pinned memory, which torch reuses, and has arrived only after `gather`'s wait."""
        home = "cpu" if self.accelerator.is_main_process else "meta"
        return tensor.to(home, non_blocking=tensor.is_cuda, copy=True)

    def _are_small(self, adapters: list[Tensor]) -> bool:
        """Enough to replicate, with their gradients, a copy of those and AdamW's moments. Every rank must call this."""
        device = self.accelerator.device
        room = room_on_gpu(device) if device.type == "cuda" else room_on_host()
        return all(from_every_rank(5 * sum(weight.nbytes for weight in adapters) <= MOST_REPLICATED * room))

    def _share_overflow(self) -> None:
        """A loss scaler skips an update that overflowed on its own rank, and an expert's gradient is on few ranks."""
        if self._experts and (grads := [weight.grad for weight in self.trained.values() if weight.grad is not None]):
            dist.all_reduce(total := nn.utils.get_total_norm(grads, math.inf))
            grads[0] += 0 * total

    def _part(self, weight: Tensor, whole: Tensor) -> Tensor:
        """This rank's, of a moment."""
        return self._experts.part(weight, whole) if self._experts else whole

    def _whole_of(self, weight: Tensor, value: Tensor) -> Tensor:
        """Of its values, a moment or a count of steps."""
        return self._experts.whole(weight, value) if self._experts and value.ndim else self._whole(value)

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor
