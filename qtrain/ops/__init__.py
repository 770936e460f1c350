"""Private. Autograd functions on tensors: LoRA over frozen weights, the gated MLP, norms, attention and the loss."""
