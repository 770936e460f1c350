"""Rows past a limit are refused early, and data of any size streams."""

import io
import json
import resource
import signal
import tempfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from transformers import PreTrainedTokenizerFast

from qtrain import QtrainError
from qtrain.data import json_files, limits, long_text, store
from qtrain.data.batches import Batching
from qtrain.data.encoding import Encoder, Example
from qtrain.data.examples import read_examples
from qtrain.data.rows import understand
from qtrain.data.sources import read_rows
from support.tokenizer import END, tiny_tokenizer

# Whatever read this far would report the byte that is not UTF-8, and not the limit.
GIANT = "a" * 300_000 + "\udcff"


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 1000)
    monkeypatch.setattr(json_files, "PIECE", 100)


def examples_in(path, text=None):
    if text is not None:
        path.write_text(text, "utf-8", "surrogateescape")
    return read_examples(path.name, read_rows(str(path)), Encoder(tiny_tokenizer()), 64)


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', 2),
        ("a.json", '[{"text": "a"},\n{"text": "', 2),
        ("a.json", '{"data": [{"text": "a"},\n{"text": "', 2),
        ("a.json", '{"messages": [{"content": "', 1),
        ("a.csv", "text\na\n", 3),
        ("a.csv", 'text\na\n"' + "some words in a quote that never closes\n" * 100, 3),
    ],
    ids=range(6),
)
def test_a_giant_row_is_refused_before_its_end(name, start, line, low_limit, tmp_path):
    with pytest.raises(QtrainError, match=f"{name}, line {line}: the row has more than"):
        examples_in(tmp_path / name, start + GIANT)


@pytest.mark.parametrize(("length", "place"), [(2000, "row 1"), (5000, "row 1 or one in its group")])
def test_a_giant_row_in_parquet(length, place, low_limit, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * length]}), tmp_path / "a.parquet", write_statistics=False)
    with pytest.raises(QtrainError, match=f"{place}: the row has more than"):
        examples_in(tmp_path / "a.parquet")


@pytest.mark.parametrize("depth", [64, 100_000])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.jsonl", '{"text": "a", "more": %s}'), ("a.json", '[{"text": "a", "more": %s}]'), ("a.tsv", "messages\n[%s]")],
)
def test_deep_nesting_is_refused(name, text, depth, tmp_path):
    with pytest.raises(QtrainError, match=rf"{name}, .*line \d.*past 64 levels"):
        examples_in(tmp_path / name, text % ("[" * depth + "]" * depth))


def test_nesting_up_to_the_limit_is_read(tmp_path):
    assert len(examples_in(tmp_path / "a.jsonl", '{"text": "a", "more": %s}' % ("[" * 63 + "]" * 63))) == 1


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("a.json", json.dumps([{"text": "a"}] * 500), 500),
        ("a.json", json.dumps({"version": 1, "data": [{"text": "a"}] * 500, "by": "me"}), 500),
        ("a.txt", "a" * (64 * 100 - 1), 100),
    ],
    ids=range(3),
)
def test_the_limit_is_on_a_row_and_not_on_the_file(name, text, count, low_limit, tmp_path):
    assert len(examples_in(tmp_path / name, text)) == count


def test_a_document_in_another_encoding_is_named_once(tmp_path):
    with pytest.raises(QtrainError, match=r"^[^:]*a\.txt: not utf-8 text at 'Caf\\xe9 au lait'"):
        examples_in(tmp_path / "a.txt", "Caf\udce9 au lait")


@pytest.fixture
def lengths_tokenised(monkeypatch):
    lengths, tokenize = [], PreTrainedTokenizerFast.__call__

    def measured(tokenizer, text, **options):
        lengths.append(len(text))
        return tokenize(tokenizer, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", measured)
    return lengths


@pytest.mark.parametrize("columns", [("question", "answer"), ("prompt", "completion")])
def test_a_long_answer_reaches_the_tokenizer_in_stretches(columns, lengths_tokenised, monkeypatch):
    encoder = Encoder(tiny_tokenizer())
    row = understand(dict(zip(columns, ["yes? " * 300, f"é yes {END} <|im_\n" * 500], strict=True)))
    whole = encoder.encode(row)
    monkeypatch.setattr(long_text, "_STRETCH", 200)
    monkeypatch.setattr(long_text, "_MARGIN", 40)
    lengths_tokenised.clear()
    assert all(map(np.array_equal, encoder.encode(row), whole))
    assert max(lengths_tokenised) < 600


def test_an_answer_with_no_place_for_a_break_is_refused_early(lengths_tokenised, monkeypatch):
    monkeypatch.setattr(long_text, "_STRETCH", 2000)
    monkeypatch.setattr(limits, "UNBROKEN_CHARACTERS", 8000)
    with pytest.raises(QtrainError, match="characters on end among which the tokenizer allows no break"):
        Encoder(tiny_tokenizer()).encode(understand({"question": "a", "answer": "b" + " " * 100_000 + "c"}))
    assert max(lengths_tokenised) == 8000


def example_of(length):
    return Example(np.arange(length, dtype=np.int32), np.arange(length) % 2 == 0)


def test_only_the_examples_of_a_step_are_read(monkeypatch):
    read = []

    class Watched(io.BytesIO):
        def read(self, size):
            read.append(range(self.tell(), self.tell() + size))
            return super().read(size)

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Watched())
    examples = store.ExampleStore()
    for _ in range(100):
        examples.append(example_of(4))
    batching = Batching(8, packing=True)
    *_, last = batching.arrange(examples)
    assert batching.largest_shape(examples) == (1, 8, 4) and batching.step(last).tokens == 8
    assert read == [range(1960, 1980), range(1980, 2000)]  # the last two, at five bytes a token


def test_a_full_disk_names_the_folder_and_the_cure():
    examples, limit = store.ExampleStore(), resource.getrlimit(resource.RLIMIT_FSIZE)
    examples.append(example_of(10))
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limit[1]))
    try:
        with pytest.raises(QtrainError, match=f"cannot keep the tokens in {tempfile.gettempdir()} .* set TMPDIR"):
            examples.append(example_of(20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        signal.signal(signal.SIGXFSZ, handler)
    assert [example.ids.tolist() for example in examples] == [list(range(10))]
