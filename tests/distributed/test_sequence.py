"""Sequence parallelism among real processes, against a dense model in stock transformers and PEFT."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import qtrain
from qtrain.distributed import enable_sequence_parallel
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.training.planning import set_checkpointing
from support.cases import slow
from support.compare import relative_error
from support.models import (
    FUSED_FAMILIES,
    assert_same_gradients,
    joined,
    loss_and_gradients,
    random_ids,
    twins,
    with_adapters,
)
from support.ranks import joined_ranks

SMOL_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 288}
DYNAMIC_ROPE = {
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
    "max_position_embeddings": 8,
}


def own_twins(folder, *arguments, **options):
    folder /= str(dist.get_rank())
    with mock.patch.object(dist, "is_initialized", lambda: False):  # or transformers would save on rank 0 alone
        return twins(folder, *arguments, **options)


def models(folder, family="llama", size=None, codec="none", lora=None, **options):
    """The split model and its dense twin."""
    model, dense = with_adapters(*own_twins(folder / family, family, **options), **lora or {})
    return enable_sequence_parallel(qtrain.optimize(model), size, codec), dense


def averaged(model, **inputs):
    loss, gradients = loss_and_gradients(model, **inputs)
    for gradient in gradients.values():
        dist.all_reduce(gradient.div_(dist.get_world_size()))
    return loss, gradients


def check_families(folder):
    """11 tokens divide by neither 2 nor 3, and Mistral's and Qwen2's windows cross the ranks' parts."""
    cases = [(family, {}) for family in FUSED_FAMILIES] + [("llama", SMOL_HEADS), ("llama", DYNAMIC_ROPE)]
    for family, options in [*cases, ("llama", {"lora": {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}})]:
        model, dense = models(folder, family, **options)
        ids = random_ids(3, 11)
        assert_same_gradients(averaged(model, input_ids=ids), loss_and_gradients(dense, input_ids=ids), 1e-5)


@pytest.mark.parametrize("ranks", [slow(2), 3])
def test_gradients_match_one_process(ranks, tmp_path):
    joined_ranks(ranks, check_families, tmp_path)


def check_batches(folder, family):
    model, dense = models(folder, family, **SMOL_HEADS)
    ids = random_ids(2, 8)
    late, right, left = ids.clone(), torch.ones_like(ids), torch.ones_like(ids)
    late[:, :6], right[0, 3:], left[1, :5] = -100, 0, 0  # the first and the last leave a rank with no targets
    left_labels = ids.masked_fill(left.cumsum(1) < 2, -100)
    for inputs in [
        {"input_ids": ids[:, :4]},
        {"input_ids": ids[:, :2]},
        {"input_ids": ids, "labels": late},
        {"input_ids": ids, "attention_mask": right, "labels": ids.masked_fill(right == 0, -100)},
        {"input_ids": ids, "attention_mask": left, "labels": left_labels},
        {"input_ids": ids, "position_ids": 3 * torch.arange(8)[None]},
        {"input_ids": ids, "shift_labels": random_ids(2, 8), "num_items_in_batch": 40},
        {"inputs_embeds": torch.randn(2, 7, 288), "labels": ids[:, :7]},
    ]:
        if inputs.get("input_ids", ids).shape[1] == 2:  # the only target sees one key, so q and k have no gradient
            assert (
                relative_error(joined(averaged(model, **inputs)[1]), joined(loss_and_gradients(dense, **inputs)[1]))
                < 1e-5
            )
        else:
            mask = {"attention_mask": torch.ones_like(ids)} if "position_ids" in inputs else {}
            assert_same_gradients(averaged(model, **inputs), loss_and_gradients(dense, **inputs | mask), 1e-5)

    lengths = [[2, 9, 2], [7, 6]]  # one document spans the ranks, and one begins at the first token of a part
    ids, positions = random_ids(2, 13), torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    documents = [document for row, sizes in zip(ids, lengths, strict=True) for document in row.split(sizes)]
    apart = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True, padding_value=-100)
    expected = loss_and_gradients(dense, input_ids=apart.clamp(min=0), labels=apart)
    assert_same_gradients(averaged(model, input_ids=ids, position_ids=positions), expected, 1e-5)
    set_checkpointing(model, True)
    assert_same_gradients(averaged(model, input_ids=ids, position_ids=positions), expected, 1e-5)
    set_checkpointing(model, False)
    for saves_attention in (False, True):
        MemoryPlan(0, 2, 0, tile=5, saves_attention=saves_attention).apply(engine_of(model))
        with mock.patch("qtrain.ops.attention.LEAST_SPAN", 1):
            assert_same_gradients(averaged(model, input_ids=ids, position_ids=positions), expected, 1e-5)


@pytest.mark.parametrize("family", [slow("llama"), "mistral"])
def test_padding_packing_and_parts_with_no_targets(family, tmp_path):
    joined_ranks(2, check_batches, tmp_path, family)


def check_with_data_parallelism(folder):
    model, dense = models(folder, size=2, **SMOL_HEADS)
    ids = random_ids(4, 11)
    own = ids.chunk(2)[dist.get_rank() // 2]
    _, gradients = loss_and_gradients(DistributedDataParallel(model), input_ids=own)
    for name, expected in loss_and_gradients(dense, input_ids=ids)[1].items():
        assert relative_error(gradients[f"module.{name}"], expected) < 1e-5, name


def test_two_groups_of_two_under_ddp(tmp_path):
    joined_ranks(4, check_with_data_parallelism, tmp_path)


def check_outputs(folder):
    model, dense = models(folder, codec="fp8")
    ids = random_ids(2, 7)
    with torch.no_grad():
        out, expected = (m.eval()(input_ids=ids, labels=ids, output_hidden_states=True) for m in (model, dense))
        for key in ("loss", "logits", "hidden_states"):
            torch.testing.assert_close(out[key], expected[key], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(model(input_ids=ids, logits_to_keep=1).logits, out.logits[:, -1:])
        assert model(input_ids=ids, labels=torch.full_like(ids, -100)).loss == 0
        assert model(input_ids=ids[:, :1]).logits.shape[1] == 1
    if dist.get_rank() == 0:  # needs no other rank
        assert torch.equal(*(m.generate(input_ids=ids, max_new_tokens=3, do_sample=False) for m in (model, dense)))
        torch.testing.assert_close(qtrain.merge(model)(ids).logits, expected.logits, rtol=1e-4, atol=1e-4)

    model = enable_sequence_parallel(copy.deepcopy(model), codec="none")
    for each in (model, dense):
        each.train()(input_ids=ids).logits.sin().sum().backward()
    for parameter, twin in zip(*([p for p in m.parameters() if p.requires_grad] for m in (model, dense)), strict=True):
        dist.all_reduce(parameter.grad)
        assert relative_error(parameter.grad / 2, twin.grad) < 1e-4
    with pytest.warns(UserWarning, match="splits no rows"):
        assert_same_gradients(averaged(model, input_ids=ids, use_cache=True), loss_and_gradients(dense, input_ids=ids))


def test_every_rank_gets_the_whole_output_and_evaluation_is_exact(tmp_path):
    joined_ranks(2, check_outputs, tmp_path)


def measure_codecs(folder, device, dtype):
    model, dense = models(folder, device=device, dtype=dtype, initializer_range=0.03, **SMOL_HEADS)
    ids, errors = random_ids(2, 37), {}
    expected = joined(loss_and_gradients(dense, input_ids=ids)[1])
    for codec in ("none", "fp8", "fp8-full", "int8"):
        enable_sequence_parallel(model, codec=codec)
        # As small as the gradient of a mean over billions of tokens.
        errors[codec] = relative_error(joined(averaged(model, loss_scale=2.0**-30, input_ids=ids)[1]), expected)

        changed = ids.to(device).index_fill(1, torch.tensor([36], device=device), 5)
        before, after = (model(input_ids=x).logits[:, :36] for x in (ids.to(device), changed))
        assert torch.equal(before, after), "a later token changed how an earlier one was rounded"
    return errors


def test_codecs_keep_the_gradient(device, tmp_path):
    is_gpu = device.type == "cuda"
    errors = joined_ranks(2, measure_codecs, tmp_path, device, torch.bfloat16 if is_gpu else torch.float32, gpu=is_gpu)[
        0
    ]
    assert errors["none"] < errors["int8"] < errors["fp8"] < errors["fp8-full"]
    assert errors["int8"] < 0.1 and errors["fp8-full"] < 0.2  # cosines of 0.995 and 0.98
    assert errors["none"] < (0.05 if is_gpu else 1e-5)


def check_refusals(folder):
    rank, plain = dist.get_rank(), own_twins(folder)[0]
    with pytest.raises(qtrain.QtrainError, match=r"after qtrain\.optimize"):
        enable_sequence_parallel(plain)
    model, ids = models(folder)[0], random_ids(2, 11)
    for arguments, message in [
        ((3,), "2 ranks cannot form sequence-parallel groups of 3"),
        ((0,), "groups of 0"),
        ((2, "int4"), "codec is 'int4'"),
        ((2, ["fp8", "int8"][rank]), "the codec is fp8 on rank 0 but int8 on rank 1"),
    ]:
        with pytest.raises(qtrain.QtrainError, match=message):
            enable_sequence_parallel(model, *arguments)
    for inputs in [
        {"input_ids": ids + rank},
        {"input_ids": ids[:, rank:]},
        {"input_ids": ids, "labels": [ids, None][rank]},
    ]:
        model(input_ids=ids)
        with pytest.raises(qtrain.QtrainError, match="must be given the same batch"):
            model(**inputs)
    assert enable_sequence_parallel(model, 1)(input_ids=ids[:, rank:]).logits.shape[1] == 11 - rank


def test_what_cannot_work_is_refused_on_every_rank(tmp_path):
    joined_ranks(2, check_refusals, tmp_path)
