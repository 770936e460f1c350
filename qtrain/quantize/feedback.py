"""Rounds a weight's columns in order, and lets those still to come make up for each error.

GPTQ does this a column at a time and QuIP#'s BlockLDLQ eight at a time; otherwise they are one algorithm. It lowers
`trace(E @ H @ E.T)`, the squared error of the layer's outputs, where `E` is the weight's error and `H` the Hessian:
the mean of `outer(x, x)` over the layer's inputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain_kernels.feedback import PANEL


class Feedback:
    """Holds the weight transposed, so that each of its columns is contiguous."""

    def __init__(self, weight: Tensor, hessian: Tensor, damping: float, step: int) -> None:
        self.columns = weight.T.clone(memory_format=torch.contiguous_format)
        self._corrections = _corrections(hessian, damping, step)

    def round(self, first: int, last: int, round_panel: Callable[..., Tensor], *by_column: Tensor) -> Tensor:
        """Return the codes of the next columns. `round_panel` takes some, with their corrections and their lines of
        `by_column`. It leaves their errors in their place, which then reach the rest in one matmul."""
        codes = []
        for start in range(first, last, PANEL):
            panel, rest = slice(start, end := min(start + PANEL, last)), slice(end, None)
            own = (each[start - first : end - first] for each in by_column)
            codes.append(round_panel(self.columns[panel], self._corrections[panel, panel], *own))
            self.columns[rest].addmm_(self._corrections[panel, rest].T, self.columns[panel], alpha=-1)
        return torch.cat(codes)


def diagonal_blocks(matrix: Tensor, size: int) -> Tensor:
    return matrix.reshape(-1, size, len(matrix) // size, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _corrections(hessian: Tensor, damping: float, step: int) -> Tensor:
    """The upper Cholesky factor of the inverse Hessian, scaled so that its diagonal blocks are the identity.

    Damping makes a singular Hessian definite. Inputs that the text never used are then simply rounded.
    """
    # The factor of the reversed matrix, reversed, is that factor's inverse, so one decomposition does.
    damped = hessian.flip(0, 1).div_(hessian.diagonal().mean().clamp(min=torch.finfo(hessian.dtype).tiny))
    damped.diagonal().add_(damping)
    lower, failure = torch.linalg.cholesky_ex(damped)
    if failure:
        raise QtrainError(f"its Hessian is singular to float32's precision; raise damping from {damping}")
    del damped
    upper, blocks = lower.flip(0, 1), len(hessian) // step
    del lower

    # Dividing block columns here is dividing block rows of the inverse.
    inverses = torch.linalg.inv(diagonal_blocks(upper, step))
    upper = torch.einsum("kbi,bij->kbj", upper.unflatten(1, (blocks, step)), inverses)
    upper = upper.flatten(1)  # apart, since each step copies a matrix that can take gigabytes
    identity = torch.eye(len(upper), device=upper.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True, unitriangular=True)
