import logging

import numpy as np
import pytest

from qtrain import QtrainError
from qtrain.data.batches import Batching
from qtrain.data.encoding import Encoder, Example
from qtrain.data.examples import end_to_end, fingerprint, read_examples
from qtrain.data.rows import Row
from support.tokenizer import tiny_tokenizer


def examples_of(rows, max_length):
    placed = [Row(f"line {number}", row) for number, row in enumerate(rows, start=1)]
    return read_examples("data", placed, Encoder(tiny_tokenizer()), max_length)


def test_dropped_and_truncated_rows_are_counted_aloud(caplog):
    sizes = [(2, 2), (20, 2), (2, 20), (16, 1), (2, 0)]
    with caplog.at_level(logging.INFO, "qtrain"):
        examples = examples_of([{"prompt": "p" * prompt, "completion": "c" * size} for prompt, size in sizes], 16)
    assert [(len(example.ids), example.targets) for example in examples] == [(5, 3), (16, 14)]
    assert "prompt alone fills max_length=16: 2 (first at line 2)" in caplog.text
    assert "truncated to max_length=16: 1 (first at line 3)" in caplog.text
    assert "empty question, answer or text: 1 (first at line 5)" in caplog.text


def test_a_long_document_loses_nothing():
    examples = examples_of([{"text": "abcdefghij"}], 4)
    assert [tiny_tokenizer().decode(example.ids) for example in examples] == ["abcd", "efgh", "ij<|im_end|>"]


def test_an_error_names_its_row():
    with pytest.raises(QtrainError, match=r"^line 2: "):
        examples_of([{"text": "a"}, {"txet": "b"}], 16)


def test_the_end_token_is_trained_though_it_is_also_the_pad_token():
    tokenizer, examples = tiny_tokenizer(), examples_of([{"text": "ab"}, {"text": "abcde"}], 16)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    (batch,) = Batching(16, packing=False, batch_size=2).step([[example] for example in examples]).batches
    assert batch.inputs["labels"][0].tolist() == [-100, *tokenizer.encode("b<|im_end|>"), -100, -100, -100]


def test_a_packed_row_restarts_positions_and_predicts_no_first_token():
    examples = examples_of([{"text": "ab"}, {"text": "c"}, {"text": "defgh"}], 6)
    batching = Batching(6, packing=True, batch_size=2)
    (batch,) = batching.step(*batching.arrange(examples)).batches
    assert batch.inputs["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 4, 5]]
    assert (batch.inputs["labels"] != -100).int().tolist() == [[0, 1, 1, 0, 1, 0], [0, 1, 1, 1, 1, 1]]
    assert batch.targets == 8


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("world_size", [1, 3])
def test_a_pass_trains_every_target_once_and_ranks_keep_in_step(packing, world_size):
    lengths = np.random.default_rng(0).integers(2, 30, 200)
    tokens = np.split(np.arange(lengths.sum(), dtype=np.int32), lengths.cumsum()[:-1])
    examples = [Example(ids, np.ones(len(ids), dtype=bool)) for ids in tokens]
    ranks = [Batching(64, packing, 2, 3, rank, world_size) for rank in range(world_size)]

    seen = []
    for rows in ranks[0].arrange(examples, seed=1):
        steps = [batching.step(rows) for batching in ranks]
        batches = [batch for step in steps for batch in step.batches if batch.targets]
        assert len({len(step.batches) for step in steps}) == 1
        assert steps[0].targets == sum(batch.targets for batch in batches)
        assert all(batch.inputs["labels"].shape[1] <= 64 for batch in batches)
        seen += [label for batch in batches for label in batch.inputs["labels"].flatten().tolist() if label != -100]
    assert sorted(seen) == [token for ids in tokens for token in ids[1:]]

    first, second = (ranks[0].arrange(examples, seed=1, epoch=epoch) for epoch in (0, 1))
    assert first[0][0][0].ids[0] != second[0][0][0].ids[0]
    assert sum(map(len, first)) <= (1.05 * lengths.sum() / 64 if packing else 200)


def test_columns_that_are_not_used_are_named(caplog):
    with caplog.at_level(logging.INFO, "qtrain"):
        examples_of([{"Question": "a", "answer": "b", "earlier": [["c", "d"]], "context": "e", "note": None}], 99)
    assert caplog.messages[-1] == "columns not used: earlier"


def test_raw_text_keeps_its_special_tokens_and_says_so(caplog):
    rows = [{"text": "a<|im_end|>"}, {"text": "a<|im_end|>b"}, {"prompt": "a<|im_start|>", "completion": "b"}]
    assert [len(example.ids) for example in examples_of(rows, 16)] == [2, 4, 4]
    assert caplog.messages == ["rows of raw text with special tokens inside, which count as such: 2 (first at line 2)"]


def test_a_chat_with_an_empty_question_is_counted(caplog):
    examples_of([{"messages": [{"role": "user", "content": None}, {"role": "assistant", "content": "b"}]}], 99)
    assert caplog.messages == ["chats with an empty turn of the user's: 1 (first at line 1)"]


def test_a_seed_gives_the_batches_and_data_the_fingerprint_that_saved_runs_rely_on():
    examples = examples_of([{"text": "x" * length} for length in (4, 1, 6, 2, 5, 3, 7)], 10)
    epoch = Batching(10, packing=True, batch_size=2).arrange(examples, seed=3, epoch=1)
    assert [[[len(example.ids) for example in row] for row in rows] for rows in epoch] == [
        [[7, 2], [6, 4]],
        [[5, 3], [8]],
    ]
    assert fingerprint(examples).startswith("654b5886d4624490")


@pytest.mark.parametrize("most", [1, 3, 4, 99])
def test_the_start_of_the_examples_end_to_end(most):
    examples = examples_of([{"text": "ab"}, {"text": "cde"}], 16)
    assert end_to_end(examples, None, most).tolist() == tiny_tokenizer().encode("ab<|im_end|>cde<|im_end|>")[:most]
