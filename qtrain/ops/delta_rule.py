"""The recurrence of gated DeltaNet, which starts afresh in each document."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.first_order import first_order
from qtrain.ops.documents import Documents
from qtrain_kernels.delta_rule import Chunks, fla
from qtrain_kernels.delta_rule.operands import Operands, lay_out, lay_out_backward
from qtrain_kernels.delta_rule.reference import delta_rule_reference
from qtrain_kernels.runtime import uses_triton


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, documents: Documents, normalize: bool
) -> Tensor:
    """q and k are `[B, S, key heads, K]`, and v and the result `[B, S, heads, V]`.

    g, the logarithm of the decay, and beta are `[B, S, heads]`. `normalize` scales q and k to length 1.
    """
    _check_shapes(q, k, v, g, beta)
    if v.dtype.itemsize == 2 and uses_triton(v.device) and _fla_serves(q.shape[3], v.shape[3]):
        return _DeltaRule.apply(q, k, v, g, beta, documents.chunks(v), normalize)
    return delta_rule_reference(q, k, v, g, beta, documents.positions(v), normalize)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, chunks: Chunks, normalize: bool
    ) -> Tensor:
        operands, inv_norms = lay_out(Operands(q, k, v, g, beta), chunks, normalize)
        out, inverses = fla.delta_rule(operands, chunks)
        ctx.save_for_backward(inverses, inv_norms, *operands)
        ctx.chunks = chunks
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inverses, inv_norms, *saved = ctx.saved_tensors
        operands = Operands(*saved)
        grads = fla.delta_rule_backward(grad, operands, inverses, ctx.chunks)
        return *lay_out_backward(grads, operands, inv_norms, ctx.chunks), None, None


@functools.cache  # and so it warns once
def _fla_serves(key_size: int, value_size: int) -> bool:
    if (version := fla.installed_version()) != fla.VERSION:
        found = f"{version} is installed" if version else "it is not installed"
        cause = f"Its kernels need fla-core {fla.VERSION}, and {found}: pip install fla-core=={fla.VERSION}"
    elif key_size > fla.WIDEST_KEY or key_size % 2 or value_size % 2:
        cause = f"Its kernels take even head sizes and keys up to {fla.WIDEST_KEY}, not {key_size} and {value_size}."
    else:
        return True
    warnings.warn(f"The gated delta rule runs as much slower PyTorch code on the GPU. {cause}", stacklevel=1)
    return False


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
    fit = q.ndim == v.ndim == 4 and q.shape == k.shape and g.shape == beta.shape == v.shape[:3]
    if not fit or q.shape[:2] != v.shape[:2] or v.shape[2] % q.shape[2]:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v, g, beta))
        raise QtrainError(f"the shapes of a gated delta rule's q, k, v, g and beta do not fit together: {shapes}")
