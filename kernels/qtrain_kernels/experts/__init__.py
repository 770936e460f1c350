"""Kernels for a mixture of experts. Their sizes depend on no value, so none of them waits for the device."""
