"""Gated DeltaNet and short convolutions, whose PyTorch code in transformers runs across packed documents."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from qtrain.fused.leaf import Leaf, Scope, in_own_memory
from qtrain.fused.stock import Snapshot
from qtrain.fused.swap import Forward, globals_named_in, with_globals
from qtrain.ops.causal_conv import causal_conv
from qtrain.ops.delta_rule import gated_delta_rule
from qtrain.ops.documents import Documents

if TYPE_CHECKING:
    from qtrain.fused.model_pass import Pass


@dataclass(frozen=True)
class Recurrent(Leaf):
    """It keeps its own forward, in which the convolution and the delta rule are ours for that call."""

    functions: tuple[str, ...]

    @classmethod
    def recognize(cls, original: nn.Module) -> Self | None:
        snapshot = Snapshot.of(original)
        functions = tuple(name for name in _FUNCTIONS if name in globals_named_in(snapshot.kind.forward))
        return cls(snapshot, functions) if functions else None

    @property
    def name(self) -> str:
        return " and ".join(sorted({"delta rule" if "delta" in name else "convolution" for name in self.functions}))

    def forward(self, scope: Scope, module: Any, stock_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if scope.run.documents is None or self.why_not(module):
            return stock_forward(*args, **kwargs)
        key_heads = vars(module).get("num_k_heads")
        ours = {name: partial(_FUNCTIONS[name], scope.run, key_heads=key_heads) for name in self.functions}
        return with_globals(self.snapshot.kind.forward, ours)(module, *args, **kwargs)


def _conv(
    run: "Pass",
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """transformers has the channels before the tokens."""
    assert run.documents
    x = x.transpose(1, 2)
    if not run.split:
        conv = run.rollout.states.conv if run.rollout else causal_conv
        out = conv(in_own_memory(run.documents.whole(x)), weight, bias, run.documents, activation)
        return run.documents.own(out).transpose(1, 2)
    before = run.split.preceding(x, weight.shape[1] - 1)
    reach, x = before.shape[1], torch.cat([before, x], dim=1)
    start = run.split.rank * run.split.part_length(run.shape[1]) - reach
    documents = _in_columns(run.documents, run.shape, start, x.shape[1])
    return causal_conv(x, weight, bias, documents, activation)[:, reach:].transpose(1, 2)


def _in_columns(documents: Documents, shape: tuple[int, int], start: int, count: int) -> Documents:
    """Those of a batch that has only these columns. The ones outside them become empty."""
    if (bounds := documents.cu_seqlens) is not None:
        bounds = bounds // shape[1] * count + (bounds % shape[1] - start).clamp(0, count)
    return Documents.bounded(shape[0], count, bounds)


def _conv_of_module(
    run: "Pass", conv: nn.Conv1d, x: Tensor, cache: None, index: int, activation: str | None = None, **_: Any
) -> Tensor:
    return _conv(run, x, conv.weight.squeeze(1), conv.bias, activation)


def _delta_rule(
    run: "Pass",
    *qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    key_heads: int | None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = qkv
    if key_heads and (copies := q.shape[2] // key_heads) > 1:  # transformers 5.17 repeats them, which fla does not need
        q, k = q[:, :, ::copies], k[:, :, ::copies]
    assert run.documents
    function: Any = run.rollout.states.delta_rule if run.rollout else gated_delta_rule
    rule = partial(function, documents=run.documents, normalize=use_qk_l2norm_in_kernel)
    if not run.split:
        return run.documents.own(rule(*map(run.documents.whole, (q, k, v, g, beta)))), None
    return run.split.recur(rule, run.shape[1], run.is_training, q, k, v, g, beta), None


# By the names under which transformers lets kernel packages replace them.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _conv,
    "causal_conv1d_forward": _conv_of_module,
    "torch_chunk_gated_delta_rule": _delta_rule,
}
