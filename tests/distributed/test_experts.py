"""Expert parallelism in a user's own loop, against stock PEFT over the dense model in one process."""

import copy
import math

import peft
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import qtrain
from qtrain import QtrainError
from qtrain.checkpoints.tensors import Tensors
from qtrain.distributed import clip_grad_norm_, enable_expert_parallel, whole_state_dict
from qtrain.distributed.experts import expert_group_of
from qtrain.engine.engine import engine_of
from qtrain.engine.memory_plan import MemoryPlan
from qtrain.layers.experts.share import Share, keep_share
from support.cases import only, slow
from support.compare import relative_error
from support.expert_folders import GPTQ, gptq_layer, write_expert_folder
from support.experts import EXPERTS, FAMILIES, adapted_twins, tiny_mixture
from support.models import joined, loss_and_gradients, random_ids, trained
from support.ranks import joined_ranks
from support.shared import MIXTURE_FIXTURES, fixture_folder

PLANS = {"plain": None, "kept": MemoryPlan(0, 0, 2), "tiled": MemoryPlan(0, 2, 0, tile=20)}
PLANS["tiled by one replica"] = MemoryPlan(0, 2, 0, tile=100)


def twins(family="qwen3_moe", is_skewed=False, **options):
    """Skewed, every token takes the first rank's experts."""
    sizes = {"num_experts": 8} if family == "qwen3_moe" else {"num_local_experts": 8} if family == "gpt_oss" else {}
    pair = adapted_twins(family, sizes=sizes, **options)
    for name, weight in (each for model in pair for each in model.named_parameters()):
        if is_skewed and name.endswith("router.bias"):
            weight.data[:2] += 100
    return pair


def batches():
    """For each rank, of another length."""
    return [random_ids(2, 9 + 12 * rank) for rank in range(dist.get_world_size())]


def mean_gradient(dense, every):
    gradients = [loss_and_gradients(dense, input_ids=ids)[1] for ids in every]
    return {name: torch.stack([each[name] for each in gradients]).mean(0) for name in gradients[0]}


def whole_gradient(model):
    return {name: expert_group_of(model).whole(x, x.grad).cpu() for name, x in trained(model).items()}


def compare_gradients(family, size, plan, is_skewed):
    (model, dense), every = twins(family, is_skewed), batches()
    if PLANS[plan]:
        PLANS[plan].apply(engine_of(qtrain.optimize(model)))
    for weight in trained(model).values() if dist.get_rank() >= size else ():  # as under another seed
        weight.data.normal_()
    wrapped = DistributedDataParallel(enable_expert_parallel(model, size, "none"))
    for _ in range(2):  # the second adds to what has been averaged
        wrapped(input_ids=(ids := every[dist.get_rank()]), labels=ids).loss.mul(0.5).backward()
    actual, expected = whole_gradient(model), mean_gradient(dense, every)
    for name, gradient in expected.items():
        assert gradient.norm() > 0 and relative_error(actual[name], gradient) < 5e-5, name
    assert clip_grad_norm_(model, 1e-3).item() == pytest.approx(joined(expected).norm().item(), rel=1e-4)
    assert joined(whole_gradient(model)).norm().item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "ranks", "size", "plan", "is_skewed"),
    [
        ("gpt_oss", 4, 2, "tiled by one replica", True),
        slow("gpt_oss", 4, 2, "tiled", True),
        slow("gpt_oss", 4, 4, "plain", True),
        slow("gpt_oss", 2, 2, "kept", True),
        slow("qwen3_moe", 4, 4, "kept", False),
        slow("qwen3_moe", 2, 1, "kept", False),
        *(slow(family, 2, 2, "tiled", False) for family in FAMILIES),
    ],
)
def test_each_adapter_gets_the_mean_gradient(family, ranks, size, plan, is_skewed):
    joined_ranks(ranks, compare_gradients, family, size, plan, is_skewed)


def train_a_copy_with_a_penalty():
    (model, dense), every = twins(), batches()
    model = copy.deepcopy(enable_expert_parallel(qtrain.optimize(model), 2, "none"))
    whole = whole_state_dict(model)
    torch.testing.assert_close({name: whole[name] for name in trained(dense)}, trained(dense), rtol=0, atol=0)

    wrapped = DistributedDataParallel(model)
    loss = wrapped(input_ids=(ids := every[dist.get_rank()]), labels=ids).loss
    (loss + sum(weight.square().sum() / 2 for weight in trained(model).values())).backward()
    actual = whole_gradient(model)
    for name, gradient in mean_gradient(dense, every).items():
        assert relative_error(actual[name] - whole[name], gradient) < 1e-3, name


@pytest.mark.parametrize("ranks", [2, slow(4)])
def test_a_copy_is_saved_whole_and_a_penalty_on_weights_counts_once(ranks):
    joined_ranks(ranks, train_a_copy_with_a_penalty)


def cosines_and_bytes(device, dtype, compute, is_skewed):
    model, dense = twins("gpt_oss", is_skewed, device=device, dtype=dtype)
    every, results = [random_ids(2, 512) for _ in range(2)], {}
    expected = joined(mean_gradient(dense, every))
    MemoryPlan(0, 1, 1).apply(engine_of(qtrain.optimize(model, compute)))
    for codec in ("none", "int8", "fp8"):
        exchange = expert_group_of(enable_expert_parallel(model, codec=codec)).exchange
        exchange.sent = exchange.saved = 0
        loss_and_gradients(DistributedDataParallel(model), input_ids=every[dist.get_rank()])
        cosine = torch.cosine_similarity(joined(whole_gradient(model)).float(), expected, dim=0).item()
        results[codec] = cosine, exchange.sent, exchange.saved
    return results


def test_codecs_keep_the_gradient_and_save_bytes():
    for results in joined_ranks(2, cosines_and_bytes, "cpu", torch.float32, "exact", True):
        (exact, whole, none), (rotated, *_), (rounded, sent, saved) = results.values()
        assert 0.99 < rounded < rotated < exact == pytest.approx(1)
        assert none == 0 and sent + saved == whole and sent < 0.35 * whole


@pytest.mark.gpu
@pytest.mark.parametrize(("compute", "is_skewed"), [("exact", True), ("exact", False), ("int8", False)])
def test_ranks_that_share_a_gpu(compute, is_skewed):
    """Rounding sends some tokens to other experts."""
    for results in joined_ranks(2, cosines_and_bytes, "cuda", torch.bfloat16, compute, is_skewed, gpu=True):
        assert all(cosine > 0.95 for cosine, _, _ in results.values()), results


def route_a_token_otherwise_when_recomputing():
    (model, dense), every, topk = twins(), batches(), torch.topk
    MemoryPlan(0, 2, 0).apply(engine_of(qtrain.optimize(model)))
    expected, ids = mean_gradient(dense, every), every[dist.get_rank()]
    wrapped = DistributedDataParallel(enable_expert_parallel(model, codec="none"))
    loss = wrapped(input_ids=ids, labels=ids).loss

    def other_topk(*args, **kwargs):
        values, indices = topk(*args, **kwargs)
        return values, torch.cat([indices[:-1], (indices[-1:] + 4) % 8])  # a row's last token, which has no gradient

    torch.topk = other_topk
    loss.backward()
    assert relative_error(joined(whole_gradient(model)), joined(expected)) < 1e-4


def test_recomputation_sends_tokens_where_they_first_went():
    joined_ranks(2, route_a_token_otherwise_when_recomputing)


def count_rows():
    (model, _), rows, send = twins("gpt_oss", is_skewed=True), [], dist.all_to_all_single
    dist.all_to_all_single = lambda out, x, *rest, **more: rows.append(x.shape) or send(out, x, *rest, **more)
    enable_expert_parallel(model, codec="none")(input_ids=random_ids(2, 10))
    return [shape[0] for shape in rows if shape[1:] == (model.config.hidden_size,)]


@pytest.mark.slow
def test_a_token_goes_once_to_a_rank_that_has_both_its_experts():
    assert joined_ranks(2, count_rows) == [[20, 40] * 2, [20, 0] * 2]


def follow_budgets():
    """One rank's batch alone would keep its activations."""
    (model, dense), every = twins(), [random_ids(2, 8), random_ids(2, 700)]
    engine = engine_of(qtrain.optimize(model))
    qtrain.optimize(model, memory_gib=engine.estimate_memory(1000).peak(2, 0, 0, 8192, False) / 2**30)
    wrapped = DistributedDataParallel(enable_expert_parallel(model, codec="none"))
    loss_and_gradients(wrapped, input_ids=every[dist.get_rank()])
    assert engine.layers[0].recomputation
    assert relative_error(joined(whole_gradient(model)), joined(mean_gradient(dense, every))) < 1e-4


@pytest.mark.slow
def test_ranks_with_unequal_batches_recompute_alike():
    joined_ranks(2, follow_budgets)


def train_clipped(clips_whole):
    model, ids = enable_expert_parallel(twins()[0], codec="none"), batches()[dist.get_rank()]
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.AdamW(trained(model).values(), 1e-2)
    for _ in range(4):
        wrapped(input_ids=ids, labels=ids).loss.backward()
        clip_grad_norm_(model, 1e-2) if clips_whole else torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-2)
        optimizer.step()
        optimizer.zero_grad()
        ids = torch.randint_like(ids, 100)


def clip_both_ways():
    train_clipped(clips_whole=True)
    with pytest.raises(QtrainError, match="have drifted apart"):
        train_clipped(clips_whole=False)


def test_clipping_by_one_ranks_norm_is_noticed():
    joined_ranks(2, clip_both_ways)


def save_and_misuse(folder):
    (model, dense), ids = twins(), random_ids()
    enable_expert_parallel(qtrain.optimize(model, memory_gib=math.inf))
    with pytest.raises(QtrainError, match="whole_state_dict"):
        model.save_pretrained(folder / "partial")
    with pytest.raises(QtrainError, match="merge it in one process"):
        qtrain.merge(model)
    with pytest.raises(QtrainError, match="size is 1, but the model holds one of 2 shares"):
        enable_expert_parallel(model, 1)
    model.save_pretrained(folder / str(dist.get_rank()), state_dict=whole_state_dict(model))
    saved = peft.load_peft_weights(folder / str(dist.get_rank()), "cpu")
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(dense), rtol=0, atol=0)

    model.add_adapter("late", peft.LoraConfig(r=2, target_modules=[], target_parameters=EXPERTS))
    model.set_adapter("late")
    with pytest.raises(QtrainError, match="an adapter came after enable_expert_parallel"):
        model(input_ids=ids)
    with torch.no_grad(), dense.disable_adapter():
        assert relative_error(enable_expert_parallel(model).eval()(ids).logits, dense(ids).logits) < 1e-5

    DistributedDataParallel(torch.nn.Sequential(model))  # which gives every rank the first one's experts
    if dist.get_rank():
        with pytest.raises(QtrainError, match="a wrapper has mixed up"):
            model(input_ids=ids)


def test_the_adapter_is_saved_whole_and_misuse_is_refused(tmp_path):
    joined_ranks(2, save_and_misuse, tmp_path)


def load_second_half(source, monkeypatch, quantize=None):
    monkeypatch.setattr(Share, "of_this_rank", lambda size: Share(1, size))
    return qtrain.load(source, quantize, device="cpu", expert_parallel=2)


def assert_loads_its_share(source, monkeypatch, quantize=None):
    keep_share(whole := qtrain.load(source, quantize, device="cpu"), Share(1, 2))
    model = load_second_half(source, monkeypatch, quantize)
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(QtrainError, match="call enable_expert_parallel"):
        model(random_ids())


@pytest.mark.parametrize("name", [*MIXTURE_FIXTURES, "moe-qwen3-gguf", "moe-qwen3-gguf-mxfp4"])
def test_a_share_loads_from_every_format(name, monkeypatch):
    assert_loads_its_share(
        next(fixture_folder(name).glob("*.gguf")) if "gguf" in name else fixture_folder(name), monkeypatch
    )


@pytest.mark.parametrize("family", only(["gpt_oss", "mixtral"], sorted(FAMILIES.keys() - {"qwen3_moe"})))
def test_a_share_is_rounded_as_it_loads(family, tmp_path, monkeypatch):
    tiny_mixture(family).save_pretrained(tmp_path)
    assert_loads_its_share(tmp_path, monkeypatch, "int4")


def test_other_experts_are_not_read(tmp_path, monkeypatch):
    write_expert_folder(tiny_mixture(num_experts=4), tmp_path, GPTQ, gptq_layer)
    read, take = set(), Tensors.take
    monkeypatch.setattr(Tensors, "take", lambda tensors, name: read.add(name) or take(tensors, name))
    load_second_half(tmp_path, monkeypatch)
    assert {name.split(".")[5] for name in read if ".experts." in name} == {"2", "3"}
