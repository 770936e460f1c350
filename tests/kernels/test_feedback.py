import pytest
import torch

from qtrain_kernels.feedback import PANEL, round_to_grid


@pytest.mark.parametrize(("lines", "outputs", "bits"), [(1, 1, 2), (37, 45, 3), (PANEL, 64, 8)])
def test_each_code_is_the_nearest_once_the_earlier_errors_are_taken_out(lines, outputs, bits, any_device):
    weight = torch.randn(lines, outputs, device=any_device)
    corrections = torch.randn(lines + 3, lines + 3, device=any_device)[3:, 3:] / 10
    scales = ((2 + 4 * torch.rand(lines, outputs, device=any_device)) / 2**bits).half()
    zeros = torch.randint(2**bits, (lines, outputs), device=any_device).float()
    codes = round_to_grid(errors := weight.clone(), corrections, scales, zeros, bits).double()

    targets = weight - corrections.double().triu(1).T @ errors.double()
    torch.testing.assert_close(errors.double(), targets - (codes - zeros) * scales, rtol=0, atol=1e-5)
    assert ((targets / scales + zeros).clamp(0, 2**bits - 1) - codes).abs().max() < 0.501


def test_ties_go_to_the_even_step(any_device):
    columns, one = torch.tensor([[-1.5, -0.5, 0.5, 1.5, 2.5, 1e30]], device=any_device), torch.ones(1, 6)
    codes = round_to_grid(columns, columns[:, :1], one.to(any_device), 3 * one.to(any_device), 4)
    assert codes.tolist() == [[1, 3, 3, 5, 5, 15]]
