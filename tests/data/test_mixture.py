"""Globs, weights, held-out shares and rows of tokens."""

import csv
import json
from collections import Counter

import pyarrow
import pytest
from pyarrow import parquet

from qtrain.cli.flags import parse_settings
from qtrain.data.encoding import Encoder
from qtrain.errors import QtrainError
from qtrain.settings import TrainSettings
from qtrain.training import inputs
from support.runs import sums, write_model, write_rows
from support.tokenizer import tiny_tokenizer


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Gives the examples to train on and those that are held out, each as its ids and those that are trained."""
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "base", gptq=False, num_hidden_layers=1)

    def read(*flags):
        settings = inputs.resolve(parse_settings("train", TrainSettings, ["--model", "base", *flags]))
        stores = inputs.load_for_training(settings, Encoder(tiny_tokenizer()))
        return [[(tuple(x.ids.tolist()), tuple(x.ids[x.trained].tolist())) for x in store] for store in stores]

    return read


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, sorted(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def test_a_glob_is_its_files_whether_or_not_a_shell_expands_it(read, tmp_path):
    (tmp_path / "more").mkdir()
    for name, count in [("b.jsonl", 2), ("a.jsonl", 3), ("more/c.jsonl", 4), ("[a].csv", 5)]:
        (write_table if name.endswith("csv") else write_rows)(tmp_path / name, sums(count))
    assert read("--data", "*.jsonl") == read("--data", "a.jsonl", "b.jsonl") != read("--data", "b.jsonl", "a.jsonl")
    assert len(read("--data", "**/*.jsonl")[0]) == 9 and len(read("--data", "[a].csv")[0]) == 5


@pytest.mark.parametrize("share", ["0.25", "25%", "0,25", ".25"])
def test_the_same_rows_are_held_out_of_any_file_that_has_them(share, read, tmp_path):
    write_rows(tmp_path / "a.jsonl", sums(20))
    write_table(tmp_path / "a.csv", [row | {"id": n, "input": ""} for n, row in enumerate(sums(20)[::-1] * 2)])
    trained, held_out = read("--data", "a.jsonl", "--eval_split", share)
    assert (len(trained), len(held_out)) == (15, 5) and not set(trained) & set(held_out)
    twice = read("--data", "a.csv", "--eval_split", share, "--seed", "7")
    assert list(map(sorted, twice)) == [sorted(2 * trained), sorted(2 * held_out)]


def test_a_row_is_held_out_in_every_layout(read, tmp_path):
    def chat(row):
        return [{"content": row["question"], "role": "user"}, {"role": "assistant", "content": row["answer"]}]

    write_rows(tmp_path / "a.jsonl", sums(20))
    write_rows(tmp_path / "chats.jsonl", [{"messages": chat(row)} for row in sums(20)])
    trained, held_out = read("--data", "a.jsonl", "--eval_split", "0.25")
    assert read("--data", "a.jsonl", "chats.jsonl", "--eval_split", "0.25") == [2 * trained, 2 * held_out]

    write_rows(tmp_path / "spaced.jsonl", [row | {"question": "\xa0" + row["question"]} for row in sums(20)])
    assert list(map(len, read("--data", "a.jsonl", "spaced.jsonl", "--eval_split", "0.25"))) == [30, 10]

    write_rows(tmp_path / "tokens.jsonl", [{"input_ids": ids} for ids, _ in trained + held_out])
    sides = [{ids for ids, _ in side} for side in read("--data", "a.jsonl", "tokens.jsonl", "--eval_split", "0.25")]
    assert sides[1] >= {ids for ids, _ in held_out} and not sides[0] & sides[1]


@pytest.fixture
def folders(tmp_path):
    for name, count in [("set/train/a.jsonl", 3), ("set/test/b.jsonl", 2), ("all/a.jsonl", 3), ("all/kept/b.jsonl", 2)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(tmp_path / name, sums(count))
    for folder in ("links", "carded"):
        (tmp_path / folder).mkdir()
    (tmp_path / "links" / "a.jsonl").symlink_to(tmp_path / "all" / "a.jsonl")
    parquet.write_table(pyarrow.Table.from_pylist(sums(2)), tmp_path / "carded" / "a.parquet")
    card = {"configs": [{"config_name": "default", "data_files": [{"split": "test", "path": "a.parquet"}]}]}
    (tmp_path / "carded" / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")


@pytest.mark.parametrize(
    "flags",
    [
        "--data set/**/*.jsonl --eval_data set",
        "--data set/train/a.jsonl set/test/b.jsonl --eval_data set/test/b.jsonl all/a.jsonl",
        "--data all --eval_data all/kept",
        "--data all --eval_data all/kept --eval_split train",
        "--data all --eval_data all",
        "--data links --eval_data all/a.jsonl",
        "--data carded/*.parquet --eval_data carded",
    ],
)
def test_no_file_is_on_both_sides(flags, folders, read):
    with pytest.raises(QtrainError, match="is to be held out, but is also among"):
        read(*flags.split())


@pytest.mark.parametrize(("data", "held_out"), [("set", "set"), ("set/train", "set/test"), ("all/a.jsonl", "all/kept")])
def test_a_folder_is_held_out_by_its_test_split_or_whole(data, held_out, folders, read):
    assert list(map(len, read("--data", data, "--eval_data", held_out))) == [3, 2]


def test_text_beside_masked_tokens_needs_a_choice(read, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "ab", "input_ids": [5, 6, 7], "labels": [-100, -100, 7]}])
    with pytest.raises(QtrainError, match="Choose with --columns input_ids=input_ids"):
        read("--data", "a.jsonl")
    assert read("--data", "a.jsonl", "--columns", "input_ids=input_ids")[0] == [((5, 6, 7), (7,))]
    for labels in ([5, 6, 7], 1):
        write_rows(tmp_path / "b.jsonl", [{"text": "ab", "input_ids": [5, 6, 7], "labels": labels}])
        assert read("--data", "a.jsonl", "--columns", "text=text") == read("--data", "b.jsonl")


def test_weights_repeat_and_thin_only_what_is_trained(read, tmp_path):
    write_rows(tmp_path / "a.jsonl", sums(30)[:10])
    write_rows(tmp_path / "b.jsonl", sums(30)[10:])
    trained, held_out = read("--data", "a.jsonl", "b.jsonl", "--data_weights", "2.5,0.25", "--eval_split", "0.2")
    assert Counter(Counter(trained).values()) == {3: 4, 2: 4, 1: 4}
    assert len(set(held_out)) == len(held_out) == 6 and not set(trained) & set(held_out)


def test_a_glob_takes_neither_a_runs_files_nor_those_to_hold_out(read, tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("a.jsonl", "b.jsonl", "run/metrics.jsonl", "run/settings.yaml"):
        write_rows(tmp_path / name, sums(2))
    assert len(read("--data", "**/*.jsonl")[0]) == 4
    with pytest.raises(QtrainError, match="is to be held out, but is also among data"):
        read("--data", "a.jsonl", "b.jsonl", "--eval_data", "b.jsonl")


@pytest.mark.parametrize("text", ["[call]", "###", "~x", "{a: b", "007", "a,b"])
def test_a_new_token_stays_the_text_that_it_is(text, tmp_path):
    for tokens in (text, [text, text]):
        (tmp_path / "run.yaml").write_text(json.dumps({"new_tokens": tokens}))
        assert parse_settings("train", TrainSettings, ["--config", str(tmp_path / "run.yaml")]).new_tokens == tokens
    assert parse_settings("train", TrainSettings, ["--new_tokens", text]).new_tokens == text


def test_a_document_is_divided_by_its_examples_and_one_row_not_at_all(read, tmp_path):
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(300))))
    trained, held_out = read("--data", "a.txt", "--eval_split", "0.5", "--max_length", "50")
    assert abs(len(trained) - len(held_out)) < 2 < len(held_out)
    write_rows(tmp_path / "a.jsonl", sums(1) * 3)
    with pytest.raises(QtrainError, match="too few different rows"):
        read("--data", "a.jsonl", "--eval_split", "0.5")


@pytest.mark.parametrize(
    ("row", "trained"),
    [
        ({"input_ids": [5, 6, 7, 8]}, (5, 6, 7, 8)),
        ({"input_ids": [5.0, 6.0, 7.0, 8.0], "labels": [-100, -100, 7, 8], "id": 3}, (7, 8)),
        ({"input_ids": [0, 5, 6, 7, 8], "attention_mask": [0, 1, 1, 1, 1], "labels": [0, -100, 6, 7, 8]}, (6, 7, 8)),
        ({"input_ids": [5, 6, 7, 8], "completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 1, 0, 1]}, (6, 8)),
    ],
)
def test_tokens_are_taken_as_they_are(row, trained, read, tmp_path):
    write_rows(tmp_path / "a.jsonl", [row])
    write_table(tmp_path / "a.csv", [{name: json.dumps(value) for name, value in row.items()}])
    assert read("--data", "a.jsonl", "a.csv")[0] == [((5, 6, 7, 8), trained)] * 2


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"labels": [6, 7, -100]}, "do not shift them"),
        ({"labels": [5, 6]}, "labels has 2 values, but input_ids has 3"),
        ({"input_ids": [5, 6, 9999]}, "holds 9999, but this model's tokenizer has only"),
        ({"input_ids": [5, 6, -100]}, "which is no token"),
        ({"input_ids": [[5, 6]]}, "must be a list of whole numbers"),
        ({"attention_mask": [1, 2, 2]}, "only 0 and 1"),
        ({"position_ids": [0, 1, 0]}, "several examples"),
        ({"seq_lengths": [2, 1]}, "several examples"),
    ],
)
def test_tokens_that_would_mislead_are_refused(more, message, read, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7]} | more])
    with pytest.raises(QtrainError, match=f"a.jsonl.*{message}"):
        read("--data", "a.jsonl")
