"""Seeded properties of the whole data reader, from a file's bytes to the batches."""

import csv
import io
import json
from unittest.mock import patch

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from qtrain import QtrainError
from qtrain.data import json_files, long_text, text_files
from qtrain.data.batches import Batching
from qtrain.data.encoding import Encoder, Example
from qtrain.data.examples import read_examples
from qtrain.data.sources import read_rows
from qtrain.data.store import ExampleStore
from support.properties import for_any, st
from support.tokenizer import CHATML, END, tiny_tokenizer

TOKENIZER = tiny_tokenizer(
    CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
)
ENCODER = Encoder(TOKENIZER)

TRICKY = ["None", "007", "1.50", "NaN", '"', ",", ";", "\t", "\n", " ", "\\", "\u2028", "\ufeff", "😀", "{{", END]
# A table's line ends are made alike inside its cells too, so there is no lone carriage return here.
words = st.sampled_from(TRICKY) | st.text(st.characters(codec="utf-8", exclude_characters="\r"), max_size=5)
texts = st.lists(words, min_size=1, max_size=4).map("".join).filter(str.strip)
pairs = st.lists(st.tuples(texts, texts), min_size=1, max_size=4)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)


def nested(leaves, keys):
    return st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


def examples_in(path, encoder=ENCODER, max_length=10**6):
    return read_examples(path.name, read_rows(str(path)), encoder, max_length)


@st.composite
def saved(draw, rows):
    """A suffix, and the rows as some program would save them under it."""
    spell = draw(st.sampled_from([str, str.upper, str.title, "{} ".format]))
    names = draw(st.permutations(["question", "answer", *draw(st.sets(st.sampled_from(["id", "note"])).map(sorted))]))
    records = [{spell(name): {"question": q, "answer": a}.get(name, "7") for name in names} for q, a in rows]
    suffix, ascii_only = draw(st.sampled_from(["jsonl", "json", "csv", "tsv", "parquet"])), draw(st.booleans())
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO(), row_group_size=3)
        return suffix, file.getvalue()
    if suffix == "jsonl":
        text = draw(st.sampled_from(["\n", "\n \n"])).join(json.dumps(row, ensure_ascii=ascii_only) for row in records)
    elif suffix == "json":
        content = draw(st.sampled_from([records, {"version": 1, "data": records}]))
        text = json.dumps(content, ensure_ascii=ascii_only, indent=draw(st.sampled_from([None, 2])))
    else:
        quoting, delimiter = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])), draw(st.sampled_from(",;\t|"))
        above = draw(st.lists(st.sampled_from([[], ["Export, 2024"], ["Text"]]), max_size=3))
        blank = draw(st.lists(st.sampled_from([[], [""] * len(names)]), max_size=2))
        body = [line for record in records for line in (record.values(), *blank)]
        writer = csv.writer(table := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator="\n")
        writer.writerows([*above, records[0], *body])
        text = table.getvalue()
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    return suffix, text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig"])))


@for_any(200, rows=pairs, data=st.data())
def test_however_rows_are_saved_the_model_sees_their_text(folder, rows, data):
    suffix, content = data.draw(saved(rows))
    (path := folder / f"rows.{suffix}").write_bytes(content)
    for example, (question, answer) in zip(examples_in(path), rows, strict=True):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        assert TOKENIZER.decode(example.ids) == TOKENIZER.apply_chat_template(messages, tokenize=False)
        assert TOKENIZER.decode(example.ids[example.trained]) == answer + END


def require_examples_or_a_short_message(path):
    try:
        assert all(example.targets for example in examples_in(path))
    except QtrainError as error:
        assert path.name in str(error) and "\n" not in str(error) and len(str(error)) < 1000


@for_any(200, rows=pairs, data=st.data())
def test_a_damaged_file_gives_examples_or_a_short_message(folder, rows, data):
    suffix, content = data.draw(saved(rows))
    start, length = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 9, len(content)]))
    damage = data.draw(st.binary(max_size=2) | st.sampled_from([b'"', b"\n", b"[", b"}", b"\\ud800"]))
    (path := folder / f"rows.{suffix}").write_bytes(content[:start] + damage + content[start + length :])
    require_examples_or_a_short_message(path)


KEYS = ["role", "content", "text", "type", "name", "function", "arguments", "tool_calls", "a\nb"]
anything = nested(scalars | st.sampled_from(["user", "gpt", "text", "{}", "[1]"]), st.sampled_from(KEYS))
any_turn = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "function_call"])},
    optional=dict.fromkeys(["content", "tool_calls", "function_call", "weight"], anything),
)
any_column = st.sampled_from(["messages", "prompt", "completion", "question", "answer", "system", "tools", "a\nb"])


@for_any(200, row=st.dictionaries(any_column, st.lists(any_turn, max_size=3) | anything, max_size=4))
def test_a_row_of_any_shape_gives_examples_or_a_short_message(folder, row):
    (path := folder / "row.jsonl").write_text(json.dumps(row))
    require_examples_or_a_short_message(path)


@for_any(
    100,
    values=st.lists(nested(scalars, st.text(max_size=2)), max_size=5),
    piece=st.integers(1, 40),
    indent=st.sampled_from([None, 1]),
)
def test_streamed_json_is_what_a_whole_read_gives(folder, values, piece, indent):
    (path := folder / "values.json").write_text(json.dumps(values, indent=indent))
    with patch.object(json_files, "PIECE", piece):
        assert [row.fields for row in read_rows(str(path))] == values


VOCABULARY = ["the ", "then", " yes", "\n", "\n\n", "  ", "é", "😀", "1234", "aaaaaaaaaa", END]


def trained_encoder(pre_tokenizer):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    corpus = [first + second for first in VOCABULARY for second in VOCABULARY]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=90, show_progress=False))
    return Encoder(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END))


@pytest.mark.parametrize(
    "encoder",
    [trained_encoder(pre_tokenizers.ByteLevel()), trained_encoder(pre_tokenizers.Metaspace("▁", "first", split=False))],
    ids=["bytes", "sentencepiece"],
)
@for_any(
    30, text=st.lists(st.sampled_from(VOCABULARY), min_size=100, max_size=300).map("".join), piece=st.integers(1, 99)
)
def test_a_document_in_stretches_gives_the_tokens_of_the_whole(folder, encoder, text, piece):
    (path := folder / "book.txt").write_text(text + "the end \n", "utf-8")
    with patch.multiple(long_text, _STRETCH=150, _MARGIN=40), patch.object(text_files, "PIECE", piece):
        windows = [example.ids.tolist() for example in examples_in(path, encoder, max_length=16)]
    whole = encoder.tokenizer.encode(f"{text}the end{END}")
    assert windows == [whole[first : first + 16] for first in range(0, len(whole) - 1, 16)]


@for_any(
    60,
    lengths=st.lists(st.integers(1, 16), min_size=1, max_size=300),
    packing=st.booleans(),
    batch_size=st.integers(1, 3),
    order=st.integers(0, 9),
)
def test_a_pass_holds_each_stored_example_once_and_whole(lengths, packing, batch_size, order):
    examples = ExampleStore()
    for number, length in enumerate(lengths):
        examples.append(Example(np.full(length, number, dtype=np.int32), np.arange(length) >= number % 3))
    steps = [list(rows) for rows in Batching(16, packing, batch_size).arrange(examples, order)]
    assert all(len(rows) == batch_size for rows in steps[:-1]) and 0 < len(steps[-1]) <= batch_size
    assert all(sum(len(example.ids) for example in row) <= 16 for rows in steps for row in rows)
    seen = sorted((example.ids.tolist(), example.trained.tolist()) for rows in steps for row in rows for example in row)
    assert seen == [([n] * length, [at >= n % 3 for at in range(length)]) for n, length in enumerate(lengths)]
