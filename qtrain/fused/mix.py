"""Which matmuls of a training pass run in 8 bits."""

from typing import NamedTuple

import torch

QUANT_DTYPES = {"exact": None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}  # of each compute mode

Site = tuple[int, str]  # a layer's index, and the name of a group of linears in it


class Mix(NamedTuple):
    """All the layers' matmuls run in `mode`, but for the forward ones at some sites."""

    mode: str
    exact_forwards: frozenset[Site] = frozenset()


EXACT, INT8 = Mix("exact"), Mix("int8")
