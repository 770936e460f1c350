"""The gated delta rule (Yang et al., 2024). Each value head has a state `[K, V]`, zero when a document begins:

    state = exp(g[t]) * state
    state = state + outer(k[t], beta[t] * (v[t] - k[t] @ state))
    out[t] = q[t] @ state / sqrt(K)

q and k are `[B, S, key heads, K]`, v is `[B, S, heads, V]`, and g and beta are `[B, S, heads]`. Neighbouring value
heads share a key head. With `normalize`, q and k are first scaled to length 1.
"""

CHUNK = 64  # tokens whose updates are solved for together
EPS = 1e-6  # under the root of a length, as in transformers and fla
