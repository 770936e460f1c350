"""The picture of a run's losses."""

import io

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qtrain.training.output.summary import Summary

_POINTS_OF_THE_MEAN = 50  # a longer run's steps are noise to the eye, so their means are drawn over them


def draw_losses(summary: Summary) -> Figure:
    figure = Figure(figsize=(7, 4), dpi=120)
    axes = figure.add_axes((0.1, 0.13, 0.87, 0.83), xlabel="Step", ylabel="Loss per trained token")
    training, held_out = summary.series("loss"), summary.series("eval_loss")
    points = np.array(list(training.items())).reshape(-1, 2)
    if len(points) < 2 * _POINTS_OF_THE_MEAN:
        axes.plot(*points.T, color="C0", marker=".", label="Training")
    else:
        means = np.array([part.mean(axis=0) for part in np.array_split(points, _POINTS_OF_THE_MEAN)])
        axes.plot(*points.T, color="C0", alpha=0.3, linewidth=0.8, label="Training")
        axes.plot(*means.T, color="C0", label=f"Mean of about {round(len(points) / len(means)):,} steps")
    if held_out:
        axes.plot(list(held_out), list(held_out.values()), "o--", color="C1", label="Held out")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    return figure


def loss_plot(summary: Summary) -> bytes:
    draw_losses(summary).savefig(png := io.BytesIO(), format="png")
    return png.getvalue()
