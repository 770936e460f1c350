"""Lets the replayed path run on a CPU. As a graph would, the stand-in sees only the tensors that it first saw."""

from qtrain.engine import cuda_graphs as replay
from qtrain.training import planning


def replay_on_the_cpu(set_attribute):
    set_attribute(replay, "run_and_record", lambda work, device: (work(), work))
    set_attribute(planning, "obstacle_to_replay", lambda model, tokens: None)
