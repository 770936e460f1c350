"""Rows that are tokens already, as transformers' and TRL's collators take them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qtrain.data.columns import MASKS
from qtrain.data.values import as_list
from qtrain.errors import QtrainError
from qtrain_kernels.cross_entropy import IGNORED


@dataclass(frozen=True)
class Tokenized:
    """Nothing is added to it, not even an end token."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        own = {name: _numbers(value, name) for name, value in fields.items()}
        ids = own.get("input_ids", np.zeros(0, dtype=np.int32))
        if (ids < 0).any():
            raise QtrainError(f"input_ids holds {ids.min()}, which is no token")
        if "seq_lengths" in own and len(own.pop("seq_lengths")) > 1:
            raise QtrainError("seq_lengths shows several examples in this row; give each a row, and qtrain packs them")
        if uneven := [name for name, numbers in own.items() if len(numbers) != len(ids)]:
            raise QtrainError(f"{uneven[0]} has {len(own[uneven[0]])} values, but input_ids has {len(ids)}")
        if odd := [name for name in ("attention_mask", *MASKS) if not np.isin(own.get(name, 0), (0, 1)).all()]:
            raise QtrainError(f"{odd[0]} must hold only 0 and 1")

        is_real, labels = own.get("attention_mask", np.ones_like(ids)) == 1, own.get("labels", ids)
        if "position_ids" in own and (np.diff(own["position_ids"][is_real]) <= 0).any():
            raise QtrainError("position_ids shows several examples in this row; give each a row, and qtrain packs them")
        if ((labels != IGNORED) & (labels != ids) & is_real).any():
            raise QtrainError(f"labels must be input_ids, with {IGNORED} for what is not trained; do not shift them")
        trained = np.all([labels != IGNORED, *(own[name] == 1 for name in MASKS if name in own)], axis=0)
        return cls(ids[is_real], trained[is_real])


def _numbers(value: object, name: str) -> NDArray[np.int32]:
    numbers = as_list(value, name)
    if not all(isinstance(each, int | float) and abs(each) < 2**31 and each == int(each) for each in numbers):
        raise QtrainError(f"{name} must be a list of whole numbers")
    return np.array(numbers, dtype=np.int32)
