"""Makes Triton's interpreter fail where a GPU would fault. Left alone, it reads any address and says nothing."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from qtrain_kernels import runtime


def check_addresses(monkeypatch):
    extents = []
    run = interpreter.GridExecutor.__call__

    def run_with_extents(self, *args, **kwargs):
        extents[:] = [_extent(tensor) for tensor in _tensors((*args, *kwargs.values())) if tensor.numel()]
        return run(self, *args, **kwargs)

    def checked(access, mask_position):
        def checked_access(self, pointers, *args, **kwargs):
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            addresses = pointers.data[np.broadcast_to(args[mask_position].data, pointers.data.shape)]
            if addresses.size:
                assert _are_inside(addresses, size, extents), "access outside every argument"
                assert int(np.bitwise_or.reduce(addresses)) % size == 0, "misaligned access"
            return access(self, pointers, *args, **kwargs)

        return checked_access

    builder = interpreter.InterpreterBuilder
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_with_extents)
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))


def pretend_gpu(monkeypatch, major):
    """Launchers choose their tiles by the card. With so few processors, each program takes several tiles."""
    properties = SimpleNamespace(major=major, minor=0, multi_processor_count=3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    runtime.gpu_info.cache_clear()


def allow_loops_over_arguments(monkeypatch):
    """Triton 3.6 calls `int` on one-element arrays, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_with_item(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_item)


def patch_once_a_launch(monkeypatch):
    """The interpreter patches `tl` again at every call of a device function, which takes a third of its time."""
    patched, patch, run = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def run_afresh(self, *args, **kwargs):
        patched.clear()
        return run(self, *args, **kwargs)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_afresh)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)


def skip_unread_overflow_checks(monkeypatch):
    """It repeats all 32-bit arithmetic in 64 bits, a quarter of its time, for an assertion that it then leaves out."""
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))


def look_up_dtypes_once(monkeypatch):
    """It builds its table of NumPy's dtypes anew for every operation."""
    known, look_up = {}, interpreter._get_np_dtype

    def remembered(dtype):
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    monkeypatch.setattr(interpreter, "_get_np_dtype", remembered)


def round_fma_once(monkeypatch):
    """As a GPU does. The interpreter rounds the product too."""

    def fma(self, x, y, z):
        return interpreter.TensorHandle(
            (x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_fma", fma)


def _are_inside(addresses, size, extents):
    lowest, highest = int(addresses.min()), int(addresses.max())
    if any(first <= lowest and highest + size <= end for first, end in extents):  # as nearly always
        return True
    return np.any([(addresses >= first) & (addresses + size <= end) for first, end in extents], axis=0).all()


def _tensors(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, TensorDescriptor):
            yield value.base


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
