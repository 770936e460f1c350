"""Sequence parallelism and its 8-bit exchanges. The names in `__all__` are public; every submodule is private."""

from qtrain.distributed.codecs import (
    per_token_dequant_fp8,
    per_token_quant_fp8,
    qkv_dequant_permute_fp8,
    qkv_permute_quant_fp8,
)
from qtrain.distributed.exchange import all_to_all
from qtrain.distributed.sequence import enable_sequence_parallel

__all__ = [
    "all_to_all",
    "enable_sequence_parallel",
    "per_token_dequant_fp8",
    "per_token_quant_fp8",
    "qkv_dequant_permute_fp8",
    "qkv_permute_quant_fp8",
]
