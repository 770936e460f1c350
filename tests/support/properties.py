"""Property tests that try the same examples on every run and machine, however slow it is."""

import functools
import inspect

import pytest
import torch

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")


def for_any(examples=30, **strategies):
    """Like `hypothesis.given`. Each example also draws the seed of its random tensors."""
    settings = hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def decorate(test):
        @functools.wraps(test)
        def seeded(*arguments, seed, **drawn):
            torch.manual_seed(seed)
            test(*arguments, **drawn)

        signature, seed = inspect.signature(test), inspect.Parameter("seed", inspect.Parameter.KEYWORD_ONLY)
        seeded.__signature__ = signature.replace(parameters=[*signature.parameters.values(), seed])
        return settings(hypothesis.given(seed=st.integers(0, 2**31), **strategies)(seeded))

    return decorate
