import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import qtrain
from qtrain import QtrainError
from qtrain.kv import CodebookCache
from qtrain.model_parts import cache_argument
from support.compare import relative_error
from support.kv import coded_logits, write_codebooks
from support.models import random_ids, tiny_model

WINDOW = 2
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "max_new_tokens": 5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kv.safetensors"


def through(model, path):
    cache = CodebookCache.load(path, model, window=WINDOW)
    return cache, {cache_argument(model): cache}


def continued(dense, codebooks, ids):
    """Greedily, after an exact prompt."""
    row = ids[0]
    for _ in range(GREEDY["max_new_tokens"]):
        row = torch.cat([row, coded_logits(dense, codebooks, row, WINDOW, ids.shape[1])[-1:].argmax(1)])
    return row[None]


@pytest.mark.parametrize("where", ["call", "generation config", "checkpoint", "checkpoint by qtrain", "under PEFT"])
def test_generate_uses_the_cache_whatever_use_cache_says(where, path, tmp_path):
    dense, ids = tiny_model(use_cache="checkpoint" not in where), random_ids(1, 9)
    expected = continued(dense, write_codebooks(path, dense), ids)
    dense.save_pretrained(folder := tmp_path / "model")
    model = qtrain.load(folder, device="cpu") if "qtrain" in where else AutoModelForCausalLM.from_pretrained(folder)
    options = GREEDY if "checkpoint" in where else GREEDY | {"use_cache": False}
    if where == "generation config":
        options = {"generation_config": GenerationConfig(**options)}
    if where == "under PEFT":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    cache, caching = through(model, path)
    assert torch.equal(model.generate(input_ids=ids, **caching, **options), expected)
    assert cache.get_seq_length() == 13
    assert model.generation_config.use_cache == ("checkpoint" not in where)


@pytest.mark.parametrize("length", [3, 8, 13])
def test_a_cache_that_was_not_reset_refuses_a_prompt_with_nothing_new(length, path):
    write_codebooks(path, model := tiny_model())
    _, caching = through(model, path)
    text = model.generate(random_ids(1, 9), **caching, **GREEDY)
    with pytest.raises(QtrainError, match=rf"already holds 13 tokens, and this prompt has only {length}; reset\(\)"):
        model.generate(text[:, :length], **caching, **GREEDY)


def test_a_padded_conversation_goes_on_from_its_whole_text_or_its_new_tokens(path):
    write_codebooks(path, model := tiny_model())
    cache, caching = through(model, path)
    mask = torch.ones(2, 16, dtype=torch.long)
    mask[0, :2] = mask[1, 8:12] = 0  # the second row's answer ended early, and its next turn is padded
    text = model.generate(random_ids(2, 6), attention_mask=mask[:, :6], **caching, **GREEDY)
    text, copied = torch.cat([text, random_ids(2, 5)], dim=1), {cache_argument(model): copy.deepcopy(cache)}
    whole = model.generate(text, attention_mask=mask, **caching, **GREEDY)
    assert torch.equal(model.generate(text[:, 10:], attention_mask=mask, **copied, **GREEDY), whole[:, 10:])


@pytest.mark.parametrize(("start", "end"), [(0, 7), (4, 9), (5, 6)])
@pytest.mark.parametrize("padding", [0, 2])
@torch.no_grad()
def test_a_call_that_repeats_positions_is_refused_and_changes_nothing(start, end, padding, path, device):
    write_codebooks(path, model := tiny_model().to(device))
    (cache, caching), ids = through(model, path), random_ids(1, 13).to(device)
    mask = (torch.arange(13, device=device) >= padding).long()[None]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    model(ids[:, :6], mask[:, :6], positions[:, :6], **caching)
    with pytest.raises(QtrainError, match="already holds 6 tokens, and this call repeats their positions"):
        model(ids[:, start:end], mask[:, : 6 + end - start], positions[:, start:end], **caching)
    assert [layer.get_seq_length() for layer in cache.layers] == [6, 6]


@torch.no_grad()
def test_by_default_a_score_reads_codes_and_a_prompt_does_not(path):
    model, ids = tiny_model(), random_ids(1, 12)
    coded, exact = coded_logits(model, write_codebooks(path, model), ids[0], WINDOW), model(ids).logits[0]
    assert relative_error(coded[-1], exact[-1]) > 0.05
    through(model, path)
    model = copy.deepcopy(model)  # whose generate must be its own
    cache, caching = through(model, path)
    for _ in range(2):
        assert relative_error(model(ids, **caching).logits[0], coded) < 1e-5
        cache.reset()
        out = model.generate(ids, **caching, **GREEDY, return_dict_in_generate=True, output_logits=True)
        assert relative_error(out.logits[0][0], exact[-1]) < 1e-5
        cache.reset()
