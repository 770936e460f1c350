"""Sizes and strides, as launchers need them."""

import torch


def with_dense_rows(rows: torch.Tensor) -> torch.Tensor:
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def rounded_up(size: int, per_doubling: int, least_step: int = 1) -> int:
    """To one of that many sizes between two powers of 2."""
    step = max(least_step, 2 ** size.bit_length() // (2 * per_doubling))
    return ceil_div(size, step) * step


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()
