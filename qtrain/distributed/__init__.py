"""Sequence and expert parallelism, in 8 bits. The names in `__all__` are public; every submodule is private."""

from qtrain.distributed.codecs import (
    per_token_dequant_fp8,
    per_token_quant_fp8,
    qkv_dequant_permute_fp8,
    qkv_permute_quant_fp8,
)
from qtrain.distributed.exchange import all_to_all
from qtrain.distributed.experts import clip_grad_norm_, enable_expert_parallel, whole_state_dict
from qtrain.distributed.sequence import enable_sequence_parallel

__all__ = [
    "all_to_all",
    "clip_grad_norm_",
    "enable_expert_parallel",
    "enable_sequence_parallel",
    "per_token_dequant_fp8",
    "per_token_quant_fp8",
    "qkv_dequant_permute_fp8",
    "qkv_permute_quant_fp8",
    "whole_state_dict",
]
