"""Flash attention for what PyTorch's kernels lack: a soft cap, sinks, heads of 512, and values narrower than keys.

    q             [B, S, heads, D]          any strides with a dense last axis, as for k, v and grad
    k             [B, S, key heads, D]      each serves a run of query heads
    v             [B, S, key heads, Dv]
    first_keys    int32 [B, S], contiguous  query `i` sees keys `first_keys[i]` to `i`; never falls along a row
    sinks         float32 [heads]           a logit that joins every softmax, and has no value
    out           [B, S, heads, Dv]
    log_sum_exp   float32 [B, heads, S]     of each query's logits, its sink included

A logit is `scale * q @ k`, and under a soft cap `softcap * tanh(logit / softcap)`. Documents and sliding windows are
both in `first_keys`, so no launch depends on where documents begin.
"""
