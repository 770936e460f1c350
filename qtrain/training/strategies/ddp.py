"""The whole model on every rank: DDP, or one process."""

from accelerate.utils import patch_environment
from torch import nn

from qtrain.distributed.experts import leave_out_of_ddp
from qtrain.training.strategies.base import Strategy


class Ddp(Strategy):
    name = "DDP"

    def _prepare(self, model: nn.Module) -> nn.Module:
        # DDP would try to broadcast weights that a back end keeps on the host.
        device, named = self.accelerator.device.type, model.named_parameters(remove_duplicate=False)
        elsewhere = [name for name, parameter in named if parameter.device.type != device]
        leave_out_of_ddp(model, elsewhere)
        if self._experts and all(weight in self._experts.factors for weight in self.trained.values()):
            return super()._prepare(model)  # DDP refuses a model that leaves it nothing to reduce
        with patch_environment(accelerate_bypass_device_map="true"):  # or DDP would take the local rank for the GPU
            return self.accelerator.prepare_model(model, device_placement=False)
