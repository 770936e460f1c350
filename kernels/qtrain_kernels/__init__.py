"""qtrain's kernels. Private: names here can change in any release.

Each operation has one file, which reads in the same order: layout, PyTorch reference, Triton kernel, launcher.
The reference is the specification, the test oracle and the CPU path. Both compute in float32 and round once.

Sizes: M rows (tokens), K inputs, N outputs, R LoRA rank.
"""

__all__: list[str] = []
