"""LoRA's thin matmuls, fused with their neighbours."""
