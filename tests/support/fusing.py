"""Proves that a model ran fused. A hook or a patched forward could not, since either would make it step aside."""

import contextlib
from unittest import mock

from peft.tuners import lora

from qtrain.fused import llama
from qtrain.ops import cross_entropy as fused_loss


@contextlib.contextmanager
def only_fused(loss=True):
    """Fused layers must run, no LoRA layer's own forward may, and with `loss` the head's forward must take the loss."""
    with (
        mock.patch.object(lora.Linear, "_check_forward_args") as plain_projection,
        mock.patch.object(llama, "_attention", wraps=llama._attention) as fused_attention,
        mock.patch.object(fused_loss, "cross_entropy", wraps=fused_loss.cross_entropy) as chunked_loss,
    ):
        yield
    assert fused_attention.called and not plain_projection.called and (chunked_loss.called or not loss)
