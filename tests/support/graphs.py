"""Lets the replayed path run on a CPU. As a graph would, the stand-in sees only the tensors that it first saw."""

from qtrain.engine import cuda_graphs as replay
from qtrain.training import planning


def graphs_on_the_cpu(set_attribute):
    set_attribute(replay, "run_and_capture", lambda work, device: (work(), work))
    set_attribute(planning, "why_not_graphed", lambda model, tokens: None)
