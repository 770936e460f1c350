"""Matches a GGUF file's tensors to those of the model that its metadata describes."""

import itertools
from collections.abc import Iterable

from transformers import PreTrainedModel

from qtrain.checkpoints.experts import expert_weights
from qtrain.checkpoints.gguf_config import read_gguf_config
from qtrain.checkpoints.gguf_experts import STACK_TYPES, stack_names
from qtrain.checkpoints.gguf_file import FLOAT_TYPES, GgufFile
from qtrain.checkpoints.gguf_layout import gguf_name, unread_names
from qtrain.errors import QtrainError
from qtrain.formats.gguf import BLOCK_TYPES


class GgufContents:
    def __init__(self, file: GgufFile) -> None:
        self.file, self.config = file, read_gguf_config(file)

    def stored_names(self, skeleton: PreTrainedModel) -> dict[str, str]:
        """The file's name for each tensor but the experts', once it is checked that they all match one for one."""
        shapes, stacks = stored_shapes(skeleton), self.stored_stacks(skeleton)
        names = {name: gguf_name(name, skeleton.config) for name in shapes if name not in stacks}
        for name, key in names.items():
            self._check(key, shapes[name], BLOCK_TYPES if len(shapes[name]) == len(squeezed(shapes[name])) == 2 else ())
        placed = {*names.values(), *itertools.chain(*stacks.values()), *unread_names(skeleton.config)}
        if spare := {key for key in self.file.tensors.keys() - placed if not key.startswith(self._drafting_blocks())}:
            raise QtrainError(f"the model that the metadata describes has no place for the tensor {min(spare)}")
        return names

    def stored_stacks(self, skeleton: PreTrainedModel) -> dict[str, list[str]]:
        """The same for each Parameter of the experts, which may be two tensors, side by side along the outputs."""
        stacks = {}
        for weights in expert_weights(skeleton):
            count, outputs, inputs = weights.shape
            stacks[weights.name] = keys = stack_names(weights, self.file.tensors)
            for key in keys:
                self._check(key, (count, outputs // len(keys), inputs), STACK_TYPES)
            if len(set(map(self._is_dense, keys))) > 1:
                raise QtrainError(f"only one of {' and '.join(keys)} is quantized; qtrain needs both, or neither")
        return stacks

    def _drafting_blocks(self) -> tuple[str, ...]:
        """Those after the model's own predict further tokens, which transformers does without."""
        count = self.file.get_size(f"{self.file.get('general.architecture', str)}.block_count")
        return tuple(f"blk.{block}." for block in range(self.config.num_hidden_layers, count))

    def _check(self, key: str, implied: tuple[int, ...], packed_types: Iterable[str]) -> None:
        kind, shape, _ = self.file.tensor(key)
        if squeezed(shape) != squeezed(implied):
            raise QtrainError(f"{key} has shape {list(shape)}, but the metadata implies {list(implied)}")
        if kind not in (readable := [*FLOAT_TYPES, *packed_types]):
            raise QtrainError(f"{key} has the type {kind}, which is not supported; use {', '.join(readable)}")

    def _is_dense(self, key: str) -> bool:
        return self.file.tensors[key].kind in FLOAT_TYPES


def stored_shapes(skeleton: PreTrainedModel) -> dict[str, tuple[int, ...]]:
    """With a tied tensor once."""
    state = skeleton.state_dict()
    buffers = [(name, buffer) for name, buffer in skeleton.named_buffers() if name in state]
    return {name: tuple(tensor.shape) for name, tensor in (*skeleton.named_parameters(), *buffers)}


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A file may leave out a dimension of one, as it does a convolution's."""
    return tuple(size for size in shape if size != 1) or (1,)
