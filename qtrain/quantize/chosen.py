"""The weights of a block that are to be quantized. Each expert's count as layers, as in a checkpoint."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from qtrain.checkpoints.experts import ExpertWeights
from qtrain.checkpoints.skeleton import out_by_in
from qtrain.checkpoints.tensors import Shapes


class Chosen(NamedTuple):
    linears: Shapes
    experts: dict[str, list[ExpertWeights]]  # by module, the first projection first

    @property
    def projections(self) -> list[ExpertWeights]:
        return [weights for own in self.experts.values() for weights in own]

    @property
    def shapes(self) -> Shapes:
        """Of every layer."""
        return self.linears | {layer: shape for own in self.projections for layer, shape in own.layer_shapes().items()}

    def weights(self, model: nn.Module, parameter: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Each layer's, as an `[out, in]` view of what `parameter` gives for a name of the model's."""
        views = {name: out_by_in(model.get_submodule(name), parameter(f"{name}.weight")) for name in self.linears}
        for weights in self.projections:
            views |= weights.by_layer(parameter(weights.name))
        return views
