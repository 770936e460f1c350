"""`all_to_all` among real processes. Every rank draws the whole tensors, so it knows what it should receive."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from qtrain import QtrainError
from qtrain.distributed import all_to_all, exchange
from support.compare import FLOATS, relative_error
from support.ranks import joined_ranks

ERRORS = {"fp8": 0.03, "fp8-full": 0.03, "int8": 0.01, "none": 0}
AXES = {"tokens": 1, "heads": 2}


@contextmanager
def collectives():
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        yield spy.call_args_list


def own(whole, axis):
    return whole.chunk(dist.get_world_size(), AXES[axis])[dist.get_rank()]


def check_both_ways(device):
    for chunk_bytes, dtype in zip([2**25, 2**25, 1], FLOATS, strict=True):
        exchange.CHUNK_BYTES = chunk_bytes
        for codec, error in ERRORS.items():
            for scatter, gather in [("heads", "tokens"), ("tokens", "heads")]:
                shapes = [(2, 15, heads, 80) for heads in (12, 3, 3)]
                wholes = [torch.randn(shape).to(device, dtype) for shape in shapes]
                grads = [
                    torch.randn(shape).to(device, dtype) * (1e-2 if dtype == torch.float16 else 1e-12)
                    for shape in shapes
                ]
                inputs = [own(whole, gather).requires_grad_() for whole in wholes]
                with collectives() as calls:
                    outputs = all_to_all(inputs, scatter, codec=codec)
                    torch.autograd.backward(outputs, [own(grad, scatter) for grad in grads])

                assert len(calls) == (8 if chunk_bytes == 1 else 2) and calls[0].args[1].dtype == torch.uint8
                for name, x, out, whole, grad in zip("qkv", inputs, outputs, wholes, grads, strict=True):
                    is_exact = codec == "none" or (codec, scatter, name) == ("fp8", "heads", "k")
                    assert out.dtype == dtype and torch.equal(out, own(whole, scatter)) == is_exact
                    assert relative_error(out, own(whole, scatter)) <= error
                    assert error / 3 <= relative_error(x.grad, own(grad, gather)) <= error


def test_values_and_gradients_reach_their_ranks(device):
    joined_ranks(3, check_both_ways, device, gpu=device.type == "cuda")


def count_bytes():
    counts = {}
    for codec in ERRORS:
        q, k, v = (torch.randn(2, 16, heads, 128, dtype=torch.bfloat16, requires_grad=True) for heads in (32, 8, 8))
        counter = exchange.Exchange(None, codec)
        with collectives() as forward:
            (out,) = counter([counter([q, k, v], "heads")[0]], "tokens")
        with collectives() as backward:
            out.sum().backward()
        counts[codec] = [sum(call.args[1].nbytes for call in calls) for calls in (forward, backward)]
        assert counter.sent == sum(counts[codec]) / 2 and counter.sent + counter.saved == 2 * q.nbytes + 2 * k.nbytes
    return counts


def test_8_bits_send_52_percent():
    counts = joined_ranks(2, count_bytes)[0]
    bfloat16 = 2 * 16 * (32 + 8 + 8 + 32) * 128 * 2
    assert counts["none"] == [bfloat16, bfloat16]
    assert max(counts["fp8-full"] + counts["int8"] + counts["fp8"][1:]) <= 0.52 * bfloat16
    assert counts["fp8"][0] == bfloat16 * (72 * 132 + 8 * 256) / (80 * 256)


def record_order():
    events, exchange.CHUNK_BYTES = [], 1

    def noting(owner, name):
        function = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: events.append(name) or function(*args, **kwargs))

    noting(exchange, "encode"), noting(exchange, "decode"), noting(dist, "all_to_all_single")
    all_to_all(torch.randn(1, 4, 4, 8), "heads")
    return events


def test_a_chunk_is_cast_while_the_last_one_travels():
    assert joined_ranks(2, record_order)[0] == ["encode", "all_to_all_single"] * 2 + ["decode"] * 2


def check_odd_calls():
    rank, x = dist.get_rank(), torch.randn(2, 4, 6, 8)
    for arguments, message in [
        ((x, "heads", None, ["fp8", "int8"][rank]), "codec is fp8 on rank 0 but int8 on rank 1"),
        ((x[..., : 8 - 2 * rank], "heads"), r"\[2, 4, 6, 8\] on rank 0 but torch.float32 \[2, 4, 6, 6\] on rank 1"),
        ((x[:, : 4 * rank], "heads"), r"\[2, 0, 6, 8\] on rank 0"),
        ((x[:, :, :3], "heads"), "2 ranks cannot share 3 heads"),
        ((x[:, :3], "tokens"), "2 ranks cannot share 3 tokens"),
        ((x[0], "heads"), r"\[batch, tokens, heads, head size\]"),
        ((x[..., :0], "heads"), r"got torch.float32 \[2, 4, 6, 0\]"),
        ((x, "rows"), "scatter is 'rows'"),
        ((x, "heads", None, "fp4"), "codec is 'fp4'"),
    ]:
        all_to_all(x, "heads")  # an agreement that was remembered would now hang
        with pytest.raises(QtrainError, match=message):
            all_to_all(*arguments)
    assert [out.shape for out in all_to_all([x[:, :0], x], "heads")] == [(2, 0, 3, 8), (2, 8, 3, 8)]
    assert all_to_all(x[:0], "tokens").shape == (0, 2, 12, 8)

    x[1, 2, 5, 0] = torch.nan
    for codec in ERRORS:
        assert all_to_all(x, "heads", codec=codec).isnan().any(-1).sum() == 2 * rank
    alone = dist.new_subgroups(1)[0]
    assert torch.equal(all_to_all(x[:1], "heads", alone, "none"), x[:1])


def test_ranks_that_differ_all_stop_and_empty_tensors_pass():
    joined_ranks(2, check_odd_calls)


def test_it_needs_a_process_group():
    with pytest.raises(QtrainError, match="has not been started"):
        all_to_all(torch.zeros(1, 2, 2, 4), "heads")
