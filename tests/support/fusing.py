"""Proves that a model ran fused. A hook or a patched forward could not, since either would make it step aside."""

import contextlib
from unittest import mock

from qtrain.engine.engine import engine_of
from qtrain.fused import head
from qtrain.layers import frozen


def assert_ran_fused(model):
    """Every group of linears, in the last call."""
    engine = engine_of(model)
    assert all(len(layer.matmuls) == 4 if layer.is_llama else layer.matmuls for layer in engine.layers)


@contextlib.contextmanager
def only_fused(model, loss=True):
    """No quantized layer's own forward may run in any call, and with `loss` the head's forward must take the loss."""
    with (
        mock.patch.object(frozen, "frozen_matmul", wraps=frozen.frozen_matmul) as plain_matmul,
        mock.patch.object(head, "cross_entropy", wraps=head.cross_entropy) as chunked_loss,
    ):
        yield
    assert_ran_fused(model)
    assert not plain_matmul.called and (chunked_loss.called or not loss)
