"""The recurrence of gated DeltaNet, which starts afresh in each document."""

from torch import Tensor

from qtrain.errors import QtrainError
from qtrain.ops.documents import Documents
from qtrain_kernels.delta_rule.reference import delta_rule_reference


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, documents: Documents, normalize: bool
) -> Tensor:
    """q and k are `[B, S, key heads, K]`, and v and the result `[B, S, heads, V]`.

    g, the logarithm of the decay, and beta are `[B, S, heads]`. `normalize` scales q and k to length 1.
    """
    _check_shapes(q, k, v, g, beta)
    return delta_rule_reference(q, k, v, g, beta, documents.positions(v), normalize)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
    fit = q.ndim == v.ndim == 4 and q.shape == k.shape and g.shape == beta.shape == v.shape[:3]
    if not fit or q.shape[:2] != v.shape[:2] or v.shape[2] % q.shape[2]:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v, g, beta))
        raise QtrainError(f"the shapes of a gated delta rule's q, k, v, g and beta do not fit together: {shapes}")
