"""Rows that begin alike compute that beginning once, and nothing but the work shows it."""

import peft
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import qtrain
from qtrain.engine import autotune
from qtrain.engine.engine import engine_of
from qtrain.fused import sharing
from qtrain.fused.mix import INT8
from qtrain.model_parts import language_model_of
from qtrain.training.planning import set_checkpointing
from support.cases import crossed, slow
from support.experts import adapted_twins
from support.graphs import graphs_on_the_cpu
from support.models import assert_as_dense, assert_same_gradients, loss_and_gradients, random_ids, twins, with_adapters
from sweep_models import dense_model
from sweep_models import twins as family_twins


def rows_of(prompts=(12, 9), answers=(3, 6, 1), system=0):
    """Each prompt with an answer of each length, after a system prompt. They differ from their first token."""
    firsts = iter(3 + torch.randperm(253))

    def text(length):
        return torch.cat([next(firsts)[None], random_ids(1, length)[0]])[:length]

    opening, asked = text(system), [text(length) for length in prompts]
    return [torch.cat([opening, prompt, text(length)]) for length in answers for prompt in asked]


def batch_of(rows, side="right"):
    ids = pad_sequence(rows, batch_first=True, padding_side=side)
    mask = (ids > 0).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask * mask.cumsum(1) < 2, -100)}
    return inputs | ({"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if side == "left" else {})


@pytest.mark.parametrize(
    ("family", "side", "checkpointing"), crossed(["llama", "mistral", "gemma3_text"], ["right", "left"], [False, True])
)
def test_layers_see_each_prefix_once(family, side, checkpointing, shapes, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, family, device=device))
    set_checkpointing(qtrain.optimize(model, cuda_graphs=False), checkpointing)
    assert_as_dense(model, dense, **batch_of(rows_of(system=5), side))
    assert shapes == {(1, 5 + 12 + 9 + 2 * 10)}


def test_prompts_padded_on_the_left_and_answers_on_the_right(shapes, tmp_path):
    """As GRPO has them, with no positions."""
    model, dense = with_adapters(*twins(tmp_path))
    rows = [torch.nn.functional.pad(row, (3 * (index % 2), 0)) for index, row in enumerate(rows_of())]
    assert_as_dense(qtrain.optimize(model, cuda_graphs=False), dense, **batch_of(rows))
    assert shapes == {(1, 12 + 9 + 2 * 10)}


def test_whole_rows_some_of_which_are_the_same(shapes, device, tmp_path):
    model, dense = with_adapters(*twins(tmp_path, device=device))
    ids = torch.stack(rows_of((250,), (6, 6)))[[0, 1, 0]]
    assert_as_dense(qtrain.optimize(model, cuda_graphs=False), dense, input_ids=ids)
    assert shapes == {(1, 262)}


def test_packed_documents(shapes, tmp_path):
    (model, dense), rows = with_adapters(*twins(tmp_path)), rows_of()
    rows.append(rows[0][:7])
    packed = {"input_ids": torch.cat(rows)[None], "position_ids": torch.cat([torch.arange(len(x)) for x in rows])[None]}
    assert_same_gradients(
        loss_and_gradients(qtrain.optimize(model), **packed), loss_and_gradients(dense, **batch_of(rows))
    )
    assert shapes == {(1, 41)}


def test_the_same_tokens_at_other_positions_are_computed_again(shapes, tmp_path):
    (model, dense), positions = with_adapters(*twins(tmp_path)), torch.arange(20) * torch.tensor([[1], [2], [1]])
    assert_as_dense(qtrain.optimize(model), dense, input_ids=random_ids(1, 20).repeat(3, 1), position_ids=positions)
    assert shapes == {(1, 39)}


@pytest.mark.usefixtures("stock_qwen3_5_on_the_cpu")
@pytest.mark.parametrize(
    "family",
    ["qwen3_5_text", "gemma3", "granite_swa", *map(slow, ["lfm2", "gemma2", "gemma4", "youtu", "qwen3_vl", "gpt2"])],
)
def test_families_share_and_replay(family, shapes, device, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    model, dense = family_twins(dense_model(family), device=device)
    qtrain.optimize(model)
    for prompts in [(40, 30), (38, 33), (31, 41)]:
        assert_as_dense(model, dense, 1e-4, **batch_of(rows_of(prompts)))
    assert shapes == {(1, 128)} and engine_of(model).graphs.recordings == 1


def test_a_module_that_takes_a_document_at_a_time_gets_each_whole(shapes):
    (model, dense), rows = family_twins(dense_model("nemotron_h")), rows_of()
    assert_as_dense(qtrain.optimize(model), dense, 1e-4, **batch_of(rows))
    assert shapes == {(1, sum(map(len, rows)))}


def test_the_routers_loss_counts_every_copy(shapes):
    model, dense = adapted_twins(sizes={"output_router_logits": True, "router_aux_loss_coef": 1.0})
    assert_as_dense(qtrain.optimize(model), dense, 1e-4, **batch_of(rows_of()))
    assert shapes == {(1, 41)}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_graph_serves_other_prefixes(checkpointing, device, tmp_path, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    model, dense = with_adapters(*twins(tmp_path, "mistral", device=device))
    set_checkpointing(qtrain.optimize(model), checkpointing)
    for rows in [rows_of((40, 30)), rows_of((20, 52)), rows_of((50,), (1, 9, 2, 0)), rows_of((9, 9, 9), system=12)]:
        assert_as_dense(model, dense, 1e-4, **batch_of(rows))
    assert engine_of(model).graphs.recordings == 1


class MultiplyAdds(TorchDispatchMode):
    """Of the linears. torch's own counter hooks every module, which would keep the rows as they are."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.count += args[-2].numel() * args[-1].shape[1]
        return func(*args, **kwargs or {})


def test_multiply_adds_fall_with_the_tokens(tmp_path):
    """A prompt of P tokens with G answers of R takes P + GR tokens for G(P + R)."""
    model = qtrain.optimize(with_adapters(*twins(tmp_path))[0])
    decoder, counts = language_model_of(model).model, []
    for ids in (torch.stack(rows_of((48,), (16,) * 4)), torch.stack(rows_of((48,) * 4, (16,)))):
        with MultiplyAdds() as counter:
            decoder(input_ids=ids).last_hidden_state.sum().backward()
        counts.append(counter.count)
    assert counts[0] / counts[1] == pytest.approx((48 + 4 * 16) / (4 * 64), rel=1e-3)


@pytest.mark.parametrize("cause", ["lora_dropout", "a rate", "NEFTune", "embeddings", "too little"])
@pytest.mark.filterwarnings("ignore:qtrain.optimize left")
def test_rows_stay_whole(cause, shapes, tmp_path):
    model = with_adapters(*twins(tmp_path), lora_dropout=0.1 * (cause == "lora_dropout"))[0]
    embedding, ids = qtrain.optimize(model).get_input_embeddings(), torch.stack(rows_of((10,), (10, 10)))
    if cause == "a rate":
        model.config.attention_dropout = 0.1
    if cause == "NEFTune":
        embedding.register_forward_hook(lambda _, __, out: out + torch.rand_like(out))
    if cause == "too little":
        ids[1, 3] += 1
    model(**{"inputs_embeds": embedding(ids)} if cause == "embeddings" else {"input_ids": ids})
    assert shapes == {(2, 20)}


def test_dropout_that_starts_between_replays_ends_the_sharing(shapes, tmp_path, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    model, ids = qtrain.optimize(with_adapters(*twins(tmp_path), lora_dropout=0.5)[0]), random_ids(1, 100).repeat(2, 1)
    for _ in range(3):
        loss_and_gradients(model.eval(), input_ids=ids)
    assert shapes == {(1, 128)} and engine_of(model).graphs.recordings
    first, second = model.train()(input_ids=ids).logits
    assert shapes == {(1, 128), (1, 256)} and not torch.allclose(first, second, atol=1e-3)


def test_dropout_that_is_idle_is_no_obstacle(shapes, tmp_path):
    model, dense = (each.eval() for each in with_adapters(*twins(tmp_path), lora_dropout=0.5))
    assert_as_dense(qtrain.optimize(model), dense, **batch_of(rows_of()))
    assert shapes == {(1, 41)}


def test_a_batch_of_mixed_adapters_keeps_its_rows(tmp_path):
    model, dense = (each.eval() for each in with_adapters(*twins(tmp_path)))
    inputs = {"input_ids": random_ids(1, 20).repeat(2, 1), "adapter_names": ["default", "__base__"], "use_cache": False}
    torch.testing.assert_close(qtrain.optimize(model)(**inputs).logits, dense(**inputs).logits, atol=1e-4, rtol=0)


def test_a_learned_prompt_is_no_token(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model, dense = (peft.get_peft_model(each, config) for each in twins(tmp_path))
    model.prompt_encoder.load_state_dict(dense.prompt_encoder.state_dict())
    assert_as_dense(qtrain.optimize(model), dense, **batch_of(rows_of()))


def test_a_call_that_would_wait_for_the_gpu_is_seldom_read_in_vain(shapes, tmp_path, monkeypatch):
    model, alike = qtrain.optimize(twins(tmp_path)[0]), random_ids(1, 20).repeat(2, 1)
    monkeypatch.setattr(sharing, "_would_stall", lambda _: True)
    monkeypatch.setattr(sharing, "_CALLS_UNREAD", 2)
    seen = []
    for ids in (alike, alike, random_ids(2, 20), alike, alike, alike):
        model(input_ids=ids)
        seen.append(shapes.pop()[0])
    assert seen == [1, 1, 2, 2, 2, 1]


def test_auto_and_a_budget(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: 2.0)
    model = qtrain.optimize(with_adapters(*twins(tmp_path))[0], "auto", memory_gib=1)
    loss_and_gradients(model, **batch_of(rows_of()))
    assert engine_of(model).mix == INT8 and (1, 41) in shapes
