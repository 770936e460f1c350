"""The whole model on every rank: DDP, or one process."""

from accelerate.utils import patch_environment
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qtrain.training.strategies.base import Strategy


class Ddp(Strategy):
    name = "DDP"

    def _prepare(self, model: nn.Module) -> nn.Module:
        # DDP would try to broadcast weights that a back end keeps on the host.
        device, named = self.accelerator.device.type, model.named_parameters(remove_duplicate=False)
        elsewhere = [name for name, parameter in named if parameter.device.type != device]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, elsewhere)
        with patch_environment(accelerate_bypass_device_map="true"):  # or DDP would take the local rank for the GPU
            return self.accelerator.prepare_model(model, device_placement=False)
