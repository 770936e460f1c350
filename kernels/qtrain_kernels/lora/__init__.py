"""LoRA's thin matmuls, fused with their neighbours. `shrunk` is `x @ A.T`, which `B` expands again."""
