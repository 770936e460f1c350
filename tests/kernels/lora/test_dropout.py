import pytest
import torch

from qtrain_kernels.lora import dropout as lora_dropout
from support.compare import assert_rounded_once, rows_apart, strided


def seed_on(device, value=1234):
    return torch.tensor([value], dtype=torch.int32, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rows", "width", "rank"), [(1, 8, 1), (65, 129, 16), (513, 40, 40)])
def test_matmuls_use_one_mask(dtype, rows, width, rank, any_device, request):
    if dtype == torch.bfloat16 and "interpreter" in request.node.name:
        pytest.skip("the interpreter cannot multiply bfloat16")
    x, grad_x = torch.randn(2, rows, width, device=any_device).to(dtype)
    A, grad_shrunk = (
        strided(torch.randn(shape, device=any_device).to(dtype)) for shape in [(rank, width), (rows, rank)]
    )
    mask = (seed_on(any_device), 0.3)
    keep = lora_dropout.keep_mask(x, *mask).double()

    for stored in (strided(x), rows_apart(x)):
        assert_rounded_once(lora_dropout.shrink(stored, A, *mask), (x * keep) @ A.double().T)
        assert_rounded_once(lora_dropout.grad_A(stored, grad_shrunk, *mask), grad_shrunk.double().T @ (x * keep))
    if rank <= 32 or dtype == torch.float32:  # a larger rank is added, and so rounded, in several parts
        expected = grad_x + grad_shrunk.double() @ A.double() * keep
        lora_dropout.add_grad_x(grad_x, grad_shrunk, A, *mask)
        assert_rounded_once(grad_x, expected)


@pytest.mark.parametrize("rate", [0.0, 0.05, 0.5])
def test_the_mask_keeps_its_share_of_every_row_and_column(rate):
    keep = lora_dropout.keep_mask(torch.empty(1024, 1024), seed_on("cpu"), rate).double()
    deviation = (rate * (1 - rate) / 1024) ** 0.5
    assert abs(keep.mean() - (1 - rate)) <= 4 * deviation / 32
    for axis in (0, 1):
        assert (keep.mean(axis) - (1 - rate)).abs().max() <= 5 * deviation


def test_neighbouring_seeds_rows_and_columns_are_unrelated():
    first, second = (lora_dropout.keep_mask(torch.empty(512, 512), seed_on("cpu", seed), 0.5) for seed in (6, 7))
    for one, other in [
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first[1:], second[:-1]),
    ]:
        assert abs((one == other).double().mean() - 0.5) < 0.005
