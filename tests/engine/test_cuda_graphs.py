import numpy as np
import pytest
import torch

import qtrain
from qtrain.data.batches import Batching
from qtrain.data.encoding import Example
from qtrain.engine import cuda_graphs
from qtrain.engine.cuda_graphs import TrainingGraph, why_not_graphed
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from support.cases import crossed
from support.compare import relative_error
from support.graphs import graphs_on_the_cpu
from support.models import joined, loss_and_gradients, trained, twins, with_adapters

# Each batch's rows, as their documents' lengths: whole rows, packed ones, fewer and shorter, too many.
BATCHES = [
    [[256], [256]],
    [[100], [256]],
    [[100, 156], [7, 9, 30]],
    [[5, 4]],
    [[256], [9]],
    [[4] * 64, [3] * 9],
    [[8, 9]],
]


def batch_of(rows):
    examples = [[Example(torch.randint(3, 256, (n,)).numpy(), np.ones(n, dtype=bool)) for n in row] for row in rows]
    return Batching(256, packing=True, batch_size=2).step(examples).batches[0].inputs


@pytest.mark.parametrize(
    ("family", "compute", "plan"),
    crossed(["llama", "mistral"], ["int8", "exact"], [MemoryPlan(0, 0, 3), MemoryPlan(2, 1, 0, tile=300)]),
    ids=str,
)
def test_padded_passes_add_up_to_the_eager_ones(family, compute, plan, device, tmp_path, monkeypatch):
    """On a CPU nothing is captured, so there this tests the padding, the buffers and when a graph is made anew."""
    is_gpu = device.type == "cuda"
    if not is_gpu:
        graphs_on_the_cpu(monkeypatch.setattr)
        plan = MemoryPlan(0, 3 - plan.kept, plan.kept, plan.tile)
    recordings, record = [], cuda_graphs.run_and_capture
    monkeypatch.setattr(cuda_graphs, "run_and_capture", lambda *args: recordings.append(1) or record(*args))
    dtype = torch.float16 if is_gpu else torch.float32
    model = qtrain.optimize(
        with_adapters(*twins(tmp_path, family, None, device, dtype, num_hidden_layers=3))[0], compute
    )
    plan.apply(engine_of(model))
    assert why_not_graphed(model, 512) == (None if is_gpu else "they need a GPU")

    batches = [batch_of(rows) for rows in BATCHES]
    eager = [loss_and_gradients(model, 256, **batch) for batch in batches]
    replay, total = TrainingGraph(model, 2, 256), 0
    tolerance = 0.05 if compute == "int8" else 0.01 if is_gpu else 1e-5  # any change flips some 8-bit roundings
    for number, (batch, (loss, gradients)) in enumerate(zip(batches, eager, strict=True), start=1):
        weight = torch.tensor(100.0 * number, device=device)
        assert relative_error(replay(batch, weight), loss) < tolerance / 10
        added = joined({name: parameter.grad.cpu() for name, parameter in trained(model).items()}) - total
        assert relative_error(added, 100 * number * joined(gradients)) < tolerance
        total += added
    assert len(recordings) == 3


@pytest.mark.gpu
def test_a_replay_runs_none_of_the_models_python(tmp_path):
    model = qtrain.optimize(with_adapters(*twins(tmp_path, device="cuda", dtype=torch.bfloat16))[0])
    graph, weight, engine = TrainingGraph(model, 2, 256), torch.ones((), device="cuda"), engine_of(model)
    first = graph(batch_of(BATCHES[0]), weight)
    for layer in engine.layers:
        layer.matmuls.clear()
    assert graph(batch_of(BATCHES[0]), weight) != first and not engine.report().matmuls


@pytest.mark.gpu
def test_each_replay_draws_new_dropout_masks(tmp_path):
    model = qtrain.optimize(with_adapters(*twins(tmp_path, device="cuda", dtype=torch.bfloat16), lora_dropout=0.5)[0])
    replay, batch = TrainingGraph(model, 2, 256), batch_of(BATCHES[2])
    assert len({replay(batch, torch.ones((), device="cuda")).item() for _ in range(4)}) == 4
    MemoryPlan(0, 1, 1).apply(engine_of(model))
    assert "dropout" in why_not_graphed(model, 512)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "plain path"),
        ({"modules_to_save": ["lm_head"]}, "head"),
        ({"trainable_token_indices": [1]}, "embedding"),
    ],
)
def test_what_a_graph_cannot_hold_is_named(options, reason, tmp_path):
    model = with_adapters(*twins(tmp_path, device="cuda", dtype=torch.bfloat16), **options)[0]
    assert reason in why_not_graphed(qtrain.optimize(model), 512)
