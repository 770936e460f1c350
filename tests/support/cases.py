"""Chooses the cases that every run takes. The others run with `pytest -m slow`, and wherever there is a GPU."""

import itertools

import pytest

SLOW = pytest.mark.slow
SLOW_TO_INTERPRET = pytest.mark.slow_to_interpret  # the same case on the references stays in every run


def slow(*values, **options):
    return pytest.param(*values, marks=SLOW, **options)


def only(quick, among, others=SLOW):
    """All the cases `among`, with a mark on those that are not in `quick`."""
    among = list(among)
    assert all(case in among for case in quick), "a quick case is not among the cases"
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=() if case in quick else others)
        for case in among
    ]


def crossed(*axes, others=SLOW):
    """Every combination. Every run takes one diagonal, and so each value at least once."""
    axes = [list(axis) for axis in axes]
    diagonal = [tuple(axis[step % len(axis)] for axis in axes) for step in range(max(map(len, axes)))]
    return only(diagonal, itertools.product(*axes), others)
