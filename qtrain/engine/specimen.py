"""What a proof runs: a stand-in with adapters, in which one layer of each kind does the work."""

from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from qtrain.engine.comparison import Outcome
from qtrain.engine.engine import Engine
from qtrain.engine.recognition import recognize
from qtrain.engine.stand_in import StandIn
from qtrain.fused.experts import Experts
from qtrain.fused.linears import Linear
from qtrain.fused.state import Fusion, layer_state
from qtrain.model_parts import ModelParts, is_classifier
from qtrain.ops.recompute import Recomputation


class Specimen:
    """It runs transformers' own code until a fusion is installed."""

    def __init__(self, model: nn.Module, inputs: dict[str, Tensor]) -> None:
        stand_in = StandIn(model)
        self.parts, self._tokens = ModelParts.of(stand_in.model), inputs["input_ids"].numel()
        if is_classifier(stand_in.model):  # which takes no batch without one
            stand_in.model.config.get_text_config().pad_token_id = 0
        with self.without_head():
            self.recognized = recognize(stand_in, inputs)
        stand_in.stop_dropout()
        for kind in self.recognized.kinds:
            paths = [path for path, leaf in kind.leaves.items() if isinstance(leaf, Linear | Experts)]
            stand_in.adapt(self.parts.layers[kind.indices[0]], paths)
        # Which also keeps the loss from decoding the head.
        stand_in.adapt(
            stand_in.model, [path for path, part in stand_in.model.named_modules() if part is self.parts.head]
        )

    def install(self, fusion: Fusion) -> Engine:
        """Snapshots are of the real model, whose windows and dropout the stand-in lacks."""
        kinds = []
        for kind in fusion.kinds:
            layer = self.parts.layers[kind.indices[0]]
            leaves = {path: leaf.as_found_in(layer.get_submodule(path)) for path, leaf in kind.leaves.items()}
            kinds.append(kind._replace(indices=kind.indices[:1], leaves=leaves))
        engine = Engine.install(self.parts, fusion._replace(kinds=tuple(kinds), mask_settings={}, loss_settings={}))
        for layer in self.parts.layers:
            layer_state(layer).recomputation = Recomputation(self._tokens, None, False)
        return engine

    def outcome(self, inputs: dict[str, Tensor], real: Tensor) -> Outcome:
        with self.without_head():
            if is_classifier(self.parts.model):  # which keeps only one token of each row
                output = self.parts.backbones[0](**inputs, use_cache=False).last_hidden_state[real]
            else:
                output = self.parts.model(**inputs, use_cache=False).logits[real]
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        return {"output": output.detach()} | self.gradients((output * direction).sum())

    def gradients(self, loss: Tensor) -> Outcome:
        trained = {name: weight for name, weight in self.parts.model.named_parameters() if weight.requires_grad}
        gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        named = zip(trained, gradients, strict=True)
        return {
            f"gradient at {name.removesuffix('.default.weight')}": value for name, value in named if value is not None
        }

    def without_head(self) -> Any:
        """Its input serves as well as the logits, and is far smaller."""
        return mock.patch.dict(vars(self.parts.head), forward=lambda hidden: hidden)
