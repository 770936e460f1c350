"""Drawing the losses takes a fifth of a tiny run, so runs publish one picture unless the test looks at it."""

import functools
from pathlib import Path

from qtrain.training.output import loss_plot
from qtrain.training.output.summary import Summary

_draw = loss_plot.loss_plot


@functools.cache
def _empty_plot():
    return _draw(Summary(Path(), 0, [], 0))


def draw_no_losses(set_attribute):
    picture = _empty_plot()
    set_attribute(loss_plot, "loss_plot", lambda summary: picture)


def draw_the_losses(set_attribute):
    set_attribute(loss_plot, "loss_plot", _draw)
