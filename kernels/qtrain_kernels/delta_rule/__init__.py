"""The gated delta rule (Yang et al., 2024). Each value head has a state `[K, V]`, zero when a document begins:

    state = exp(g[t]) * state
    state = state + outer(k[t], beta[t] * (v[t] - k[t] @ state))
    out[t] = q[t] @ state / sqrt(K)

q and k are `[B, S, key heads, K]`, v is `[B, S, heads, V]`, and g and beta are `[B, S, heads]`. Neighbouring value
heads share a key head. With `normalize`, q and k are first scaled to length 1.
"""

from typing import NamedTuple

from torch import Tensor

CHUNK = 64  # tokens whose updates are solved for together
EPS = 1e-6  # under the root of a length, as in transformers and fla


class Chunks(NamedTuple):
    """Documents cut into chunks, in int32. Documents may be empty, and spare chunks may follow the last one's end."""

    cu_seqlens: Tensor  # [documents + 1]: the tokens before each document
    offsets: Tensor  # [documents + 1]: the chunks before each document
    indices: Tensor  # [chunks, 2]: each chunk's document, and its place there
