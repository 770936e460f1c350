import torch

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def assert_rounded_once(actual, exact):
    """`actual` is `exact` to within one step of its dtype. Half a step would do, but the interpreter truncates."""
    noise = 1e-5 * float(exact.abs().max()) if exact.numel() else 0  # of float32 sums and fast exponentials
    torch.testing.assert_close(actual.double(), exact.double(), rtol=torch.finfo(actual.dtype).eps, atol=noise)


def relative_error(actual, expected):
    return float((actual.double().cpu() - expected.double().cpu()).norm() / expected.double().norm())


def rows_apart(matrix):
    """The same values, with others between the rows."""
    return torch.nn.functional.pad(matrix, (0, 5), value=77)[:, :-5]


def strided(tensor):
    """The same values, in memory that is dense along no axis."""
    return torch.stack([tensor, torch.full_like(tensor, 77)], dim=-1)[..., 0]
