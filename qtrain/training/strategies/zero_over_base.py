"""ZeRO-3 for the frozen base alone. Small adapters are replicated, and their gradients averaged once a step.

DeepSpeed spends Python's time on each module and tensor that it knows, several times a pass. So it is not given the
model, but a bare module for each unit, which holds that one's frozen matrices and through which its calls pass.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn

from qtrain.distributed.flat import flattened_layers
from qtrain.distributed.units import gather_as_one_unit, is_sharded, read_by_several_units
from qtrain.engine.memory_estimate import gathered_bytes
from qtrain.engine.trial import trained
from qtrain.model_parts import untied_tables
from qtrain.training.strategies.base import Strategy


class ZeroOverBase(Strategy):
    name = "ZeRO-3"
    shards_base = True
    has_hooks = True

    def __init__(self, accelerator: Accelerator, max_grad_norm: float, deepspeed: Any, config: dict[str, Any]) -> None:
        super().__init__(accelerator, max_grad_norm)
        self._deepspeed, self._config = deepspeed, config

    def place(self, model: Any) -> int:
        extra, device, shared = gathered_bytes(model), self.accelerator.device, read_by_several_units(model)
        self._replicated = trained(model)
        units = [self._shard(layer, but=shared) for layer in flattened_layers(model, device)]
        for unit in units:
            gather_as_one_unit(unit)
        units += map(self._shard, untied_tables(model))
        root = self._shard(model).extend(units)
        model.generate = partial(root, call=model.generate)  # PEFT's does not pass through the root's forward
        model.to(device)  # for all the rest
        self._engine = self._deepspeed.initialize(model=root, config=self._config)[0]  # which adds its hooks
        return extra

    def backward(self, loss_of: Callable[[nn.Module], Tensor], is_last: bool) -> Tensor:
        loss = super().backward(loss_of, is_last)
        self._engine.optimizer.partition_all_parameters()  # a unit whose inputs have no gradient is still gathered
        return loss

    def close(self) -> None:
        self._engine.destroy()
        super().close()

    def _shard(self, module: nn.Module, but: Container[Tensor] = ()) -> "_Unit":
        """Less what another unit has, and less vectors, which are not worth a gather."""
        frozen = [x for x in module.parameters() if not (x.requires_grad or is_sharded(x) or x in but)]
        unit = _Unit([x for x in frozen if x.ndim > 1 or not x.is_floating_point()])
        self._deepspeed.zero.Init(module=unit, config_dict_or_path=self._config)  # also moves them to the device
        module._compiled_call_impl = partial(unit, call=module._call_impl)  # torch's way around a call and its hooks
        return unit


class _Unit(nn.ModuleList):
    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        for index, weight in enumerate(weights):
            self.register_parameter(f"weight_{index}", weight)

    def forward(self, *args: Any, call: Callable[..., Any], **kwargs: Any) -> Any:
        return call(*args, **kwargs)
