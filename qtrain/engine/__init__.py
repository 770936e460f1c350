"""Private. What runs an optimized model: `optimize`, phases, the memory plan, CUDA graphs and autotuning."""
