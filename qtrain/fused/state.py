"""What the swapped forwards read. The engine sets it."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn

from qtrain.attachments import attached
from qtrain.distributed.sequence import Splittable
from qtrain.fused.leaf import Leaf
from qtrain.fused.mix import Mix
from qtrain.layers.matmul.base import SharedInput
from qtrain.layers.matmul.eight_bit import OutlierState
from qtrain.model_parts import ModelParts
from qtrain.ops.chunked_loss import LogitTransform
from qtrain.ops.key_pool import KeyPool
from qtrain.ops.recompute import Recomputation
from qtrain.ops.row_states import RowStates

if TYPE_CHECKING:
    from qtrain.fused.model_pass import Pass


class LayerKind(NamedTuple):
    """Layers that have the same modules and settings, and get the same mask."""

    indices: tuple[int, ...]
    leaves: Mapping[str, Leaf]  # by path
    unfused: Mapping[str, str]  # the leaves that failed the proof, each with the reason
    is_llama: bool = False  # whether `llama.py` may run it whole


class Fusion(NamedTuple):
    """What was recognised in a model, and proved. Each `why_not` is None if that part passed."""

    kinds: tuple[LayerKind, ...]
    around_layers: Mapping[str, Leaf]  # by path in the decoder
    position_tables: tuple[str, ...]  # the paths of the modules there that make RoPE's tables
    logits: LogitTransform
    shifts_labels: bool  # where not, as in BART, a label is its own position's target
    why_not_attention: str | None  # to our attention standing in for transformers' masks and function
    why_not_packed_by_masks: str | None  # to documents staying apart without it
    why_not_loss: str | None
    prove_split: Callable[["ModelState"], str | None]  # gives its `why_not`; only those who split pay for it
    mask_settings: Mapping[str, Any]  # the config's, at the time
    loss_settings: Mapping[str, Any]  # the config's and the model's
    drops_padding: bool = False
    shares_prefixes: bool = False


@dataclass
class LayerState:
    leaves: Mapping[str, Leaf] = field(default_factory=dict)
    is_llama: bool = False
    index: int = -1  # among the decoder's layers, as `optimize` found them
    recomputation: Recomputation | None = None  # unless it keeps its activations
    outliers: defaultdict[str, OutlierState] = field(default_factory=lambda: defaultdict(OutlierState))  # by group
    matmuls: dict[str, SharedInput] = field(default_factory=dict)  # of the groups that its last call ran fused


Decode = Callable[["Pass", dict[str, Any]], Any]  # runs the decoder in a pass, with these arguments


class ModelChanged(Exception):
    """A call was prepared for a replay, on trust that the model was as before. It must start again."""


class Replayer(Protocol):
    @property
    def scratch(self) -> Tensor | None:
        """Bytes that anything may use until the decoder next runs, forward or back."""

    def why_not(self, state: "ModelState") -> str | None:
        """Why no pass of the model, as it is now, will be replayed."""

    def most_tokens(self, run: "Pass", given: dict[str, Any]) -> int:
        """That a call like this may have and be replayed, or 0."""

    def decode(self, decode: Decode, run: "Pass", given: dict[str, Any]) -> Any:
        """The result of `decode(run, given)`. Every call of the decoder comes through here."""


class Rollout(Protocol):
    """Generation that remembers the earlier tokens itself, so that its calls need no cache."""

    keys: KeyPool
    states: RowStates

    def decode(self, decode: Decode, run: "Pass", given: dict[str, Any]) -> Any:
        """In place of the `Replayer`'s."""


@dataclass(eq=False, repr=False)
class ModelState(Splittable):
    """Attached to the model and to its backbones."""

    parts: ModelParts
    fusion: Fusion
    graphs: Replayer
    compute: str = "exact"  # a mode, or "auto" for as long as that may choose again
    is_evaluating: bool = False  # whether the policy's last pass was an evaluation's
    calls_unread: int = 0  # that will not wait for the GPU to look for shared prefixes, since the last found none

    @property
    def model(self) -> Any:
        return self.parts.model

    @property
    def is_llama(self) -> bool:
        return all(kind.is_llama for kind in self.fusion.kinds)

    def kind_of(self, layer: nn.Module) -> int | None:
        """Its place in `fusion.kinds`, wherever the layer has moved since `optimize`. None if it came later."""
        index = layer_state(layer).index
        return next((place for place, kind in enumerate(self.fusion.kinds) if index in kind.indices), None)

    def why_not_split(self) -> str | None:
        return self.fusion.prove_split(self)

    @property
    @abstractmethod
    def mix(self) -> Mix:
        """For the next pass."""

    @abstractmethod
    def autotune(self, run: "Pass", decode: Callable[[], Any]) -> None:
        """Called before each training pass under "auto". `decode` runs the decoder on its batch."""

    @abstractmethod
    def count_pass(self) -> None:
        """Called after each of those."""

    @abstractmethod
    def plan_pass(self, run: "Pass") -> None:
        """Called before each training pass. It may set the layers' `recomputation`."""

    @abstractmethod
    def checkpointing(self, hidden: Tensor) -> Recomputation | None:
        """For a layer that has this input, and on which transformers' gradient checkpointing is on."""


def layer_state(layer: nn.Module) -> LayerState:
    """A layer that came after `optimize` has none, and gets one that does not last."""
    return attached(layer, LayerState) or LayerState()
