"""Private. What `optimize` swaps into a model: fused LoRA projections, decoder layers, attention and loss."""
