"""The model whose distribution a run learns, in place of the data's next tokens."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from qtrain.checkpoints.bare_weights import needed_dense
from qtrain.checkpoints.folder_tokenizer import tokenizer_home
from qtrain.checkpoints.load import load_through
from qtrain.checkpoints.record import record_of
from qtrain.checkpoints.skeleton import router_shapes
from qtrain.engine.engine import engine_of, fuses_loss, require_next_token_loss
from qtrain.engine.optimize import optimize
from qtrain.engine.phases import set_phase
from qtrain.engine.placement import keeps_any_on_host
from qtrain.errors import QtrainError
from qtrain.layers.linear import QuantLinear, stored_weight
from qtrain.model_parts import decoder_layers
from qtrain.ops.divergence import Lesson
from qtrain.settings import TrainSettings
from qtrain.training.inference import position_limit
from qtrain.training.tokenizer import read_tokenizer

logger = logging.getLogger(__name__)

_MOST_ON_GPU = 1 / 3  # of its memory, unless the settings name a back end


class Teacher:
    """Every rank has a whole one. It is never sharded, and takes whole rows."""

    def __init__(self, settings: TrainSettings, dtype: str, device: torch.device, room: float) -> None:
        """`room` is the memory that every rank has, in bytes."""
        self._name = name = str(settings.teacher)
        self.model = model = load_through(name, None, dtype, device, torch.device("cpu"))
        self.fingerprint = record_of(model).base.weights
        is_large = device.type == "cuda" and sum(weight.nbytes for weight in model.parameters()) > _MOST_ON_GPU * room
        backend = settings.teacher_backend or ("stream" if is_large else "auto")
        if keeps_any_on_host(teacher_backend=backend):
            _give_back_ends_to_dense_layers(model)
            logger.info("The teacher's layers stay in host memory.")
        set_phase(optimize(model, cuda_graphs=False), "train", backend=backend, device=device).eval()
        require_fused_loss(model, f"the teacher {name}")

    def require_to_read(self, tokenizer: PreTrainedTokenizerBase, longest: int) -> None:
        """Examples of that tokenizer's. Either vocabulary may be padded further than the other."""
        own = {number: token for token, number in read_tokenizer(tokenizer_home(self._name)).get_vocab().items()}
        rows = self.model.get_input_embeddings().weight.shape[0]
        for token, number in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
            if number >= rows or own.get(number, token) != token:
                found = repr(own[number]) if number in own else "missing"
                raise QtrainError(
                    f"the teacher {self._name} has another vocabulary: token {number} is {found} there, and {token!r} "
                    "in the model. Choose a teacher with the model's tokenizer"
                )
        if longest > (limit := position_limit(self.model.config)):
            raise QtrainError(f"an example has {longest} tokens, but the teacher has {limit} positions; set max_length")

    def bytes_for(self, rows: int, length: int, longest: int) -> int:
        """The most that it holds on the device, for such a batch."""
        engine = engine_of(self.model)
        assert engine
        estimate = engine.estimate_memory(rows * length, longest, length=length)
        return estimate.peak(0, 0, len(estimate.layers), rows * length, saves_attention=False)

    @torch.no_grad()
    def lesson(self, inputs: dict[str, Tensor]) -> Lesson:
        engine, found = engine_of(self.model), []
        assert engine

        def take(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            found.append(args[0])
            return args[0][:, :1]  # so that it makes hardly any logits

        with engine.parts.head.register_forward_pre_hook(take):
            self.model(**inputs | {"labels": None}, use_cache=False)
        return Lesson(found[0], engine.parts.head.forward, engine.fusion.logits)


def require_fused_loss(model: nn.Module, name: str) -> None:
    """Only that shows what becomes of a head's output, and holds few logits at once."""
    if not fuses_loss(model):
        raise QtrainError(f"learning from a teacher needs a fused loss, which {name} lacks; qtrain inspect says why")
    require_next_token_loss(model)


def _give_back_ends_to_dense_layers(model: PreTrainedModel) -> None:
    """Only a `QuantLinear` has one, but its format may be the dense one."""
    bare = needed_dense(model).union(router_shapes(model))
    for path, layer in decoder_layers(model).items():
        linear: Any
        for name, linear in list(layer.named_modules(prefix=path)):
            if type(linear) is nn.Linear and name not in bare:
                model.set_submodule(name, QuantLinear(stored_weight(linear), linear.bias, model.dtype))
