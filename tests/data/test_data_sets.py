"""Folders and Hub repositories: which of their files are read."""

import gzip
import io
import json
import zipfile

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from qtrain import QtrainError
from qtrain.data.rows import Document
from qtrain.data.sources import read_rows

CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en/a.jsonl}, {split: test, path: en/b.jsonl}]
- config_name: de
  data_files: de/*.jsonl
---
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def content(name):
    """One row, whose text is the file's name."""
    kind, row = name.lower().rpartition(".")[2], json.dumps({"text": name})
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": [name]}), file := io.BytesIO())
        return file.getvalue()
    if kind == "gz":
        return gzip.compress(row.encode())
    return {"csv": f"text\n{name}\n", "txt": name, "md": name}.get(kind, row).encode()


def files(names):
    return {name: content(name) for name in names.split()}


def folder_of(tmp_path, names):
    for name, data in files(names).items():
        (path := tmp_path / "set" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(data)
    return tmp_path / "set"


def texts(source, **options):
    rows = (row.fields for row in read_rows(str(source), **options))
    return " ".join("".join(row.pieces) if isinstance(row, Document) else row["text"] for row in rows)


@pytest.mark.parametrize(
    "names",
    [
        "dog-training.jsonl orders.jsonl returns.jsonl",
        "orders.jsonl web-dev.jsonl",
        "blood-test.jsonl web-dev.jsonl",
        "eval-tips/a.jsonl orders.jsonl",
        "A.JSONL b.csv c.jsonl.gz d.txt e[1].parquet more/f.json",
        "license-questions.jsonl readme-writing.csv",
    ],
)
def test_every_file_of_a_folder_without_splits_is_read(names, tmp_path):
    assert texts(folder_of(tmp_path, f"{names} README.md LICENSE.txt .old/a.jsonl dataset_infos.json")) == names


@pytest.mark.parametrize(
    ("train", "split", "held_out"),
    [
        ("train.csv", "test", "test.jsonl"),
        ("train/a.jsonl train/dev.jsonl", "test", "test/a.jsonl"),
        ("faq_train.jsonl", "validation", "faq_dev.jsonl"),
        ("train-01.jsonl.gz train_more.jsonl", "test", "eval.jsonl"),
        ("data/train-00000-of-00001-4f.parquet", "hard", "data/hard-00000-of-00001-a9.parquet"),
    ],
)
def test_names_that_plainly_are_splits_keep_them_apart(train, split, held_out, tmp_path):
    folder = folder_of(tmp_path, f"{train} {held_out}")
    assert (texts(folder), texts(folder, split=split)) == (train, held_out)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.jsonl test.jsonl extra.jsonl", "which split these are in: extra.jsonl. Put"),
        ("train.jsonl held_out.jsonl", "which split these are in: held_out.jsonl. Put"),
        ("faq.jsonl faq_test.jsonl", "which split these are in: faq.jsonl. Put"),
        ("train.jsonl web-dev.jsonl", "which split these are in: web-dev.jsonl. Put"),
        ("dog-training.jsonl web-dev.jsonl", "which split these are in: web-dev.jsonl. Put"),
        ("a.csv a.xlsx b.xlsx", "would be left out: b.xlsx. Save"),
    ],
)
def test_a_file_that_would_be_left_out_stops_the_read(names, message, tmp_path):
    with pytest.raises(QtrainError, match=message):
        texts(folder_of(tmp_path, names))


def test_linked_folders_and_every_member_of_an_archive_are_read(tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/linked").symlink_to(folder_of(tmp_path, "a.jsonl"))
    with zipfile.ZipFile(tmp_path / "top/more.zip", "w") as archive:
        for name, data in files("b.jsonl c.txt d.parquet README.md __MACOSX/b.jsonl").items():
            archive.writestr(name, data)
    assert texts(tmp_path / "top") == "a.jsonl b.jsonl c.txt d.parquet"


def test_arrow_files_and_streams_and_an_empty_shard_are_read(tmp_path):
    folder = folder_of(tmp_path, "c.parquet")
    for name, writer in [("a.arrow", pyarrow.ipc.new_file), ("b.arrow", pyarrow.ipc.new_stream)]:
        with writer(folder / name, (table := pyarrow.table({"text": [name]})).schema) as file:
            file.write(table)
    pyarrow.parquet.write_table(table.slice(0, 0), folder / "empty.parquet")
    assert texts(folder) == "a.arrow b.arrow c.parquet"


def test_a_folders_parquet_may_have_the_json_columns_of_datasets(tmp_path):
    row = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "weight": 1}]}
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list([row], features).to_parquet(folder_of(tmp_path, "README.md") / "a.parquet")
    assert [row.fields for row in read_rows(str(tmp_path / "set"))] == [row]


def test_a_card_that_lists_the_files_decides(tmp_path):
    folder = folder_of(tmp_path, "en/a.jsonl en/b.jsonl de/c.jsonl raw.jsonl")
    (folder / "README.md").write_text(CARD)
    assert [texts(folder, subset="en"), texts(folder, subset="de")] == ["en/a.jsonl", "de/c.jsonl"]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "txt", "jsonl.gz", "parquet"])
def test_a_hub_data_set_that_was_read_once_is_read_offline(kind, hub):
    hub.push("shop/faq", files(names := f"train-1.{kind} train-2.{kind}"), kind="dataset")
    assert texts("shop/faq") == names
    hub.reset()
    hub.go_offline()
    assert texts("shop/faq") == names and not hub.requests


def test_offline_each_subset_and_split_gives_its_own_rows_or_an_error(hub):
    hub.push("shop/faq", files("en/a.jsonl en/b.jsonl de/c.jsonl") | {"README.md": CARD}, kind="dataset")
    online = [texts("shop/faq", subset=subset) for subset in ("en", "de")]
    assert hub.downloads() == ["README.md", "de/c.jsonl", "en/a.jsonl"]
    hub.go_offline()
    assert [texts("shop/faq", subset=subset) for subset in ("en", "de")] == online == ["en/a.jsonl", "de/c.jsonl"]
    with pytest.raises(QtrainError, match=r"shop/faq.*Offline"):
        texts("shop/faq", subset="en", split="test")


@pytest.mark.parametrize("status", [503, None])
def test_a_cached_data_set_does_not_wait_for_a_hub_that_is_down(status, hub):
    hub.push("shop/faq", files("a.jsonl"), kind="dataset")
    texts("shop/faq")
    hub.reset()
    hub.fail(status)
    assert texts("shop/faq") == "a.jsonl" and len(hub.requests) == 1 and not hub.waited


def test_a_new_commit_is_read_and_one_that_was_fetched_in_part_is_not(hub):
    hub.push("shop/faq", files("a.jsonl"), kind="dataset")
    texts("shop/faq")
    hub.push("shop/faq", files("b.jsonl c.jsonl"), kind="dataset")
    hub.fail(503, r"resolve/.*c\.jsonl")
    with pytest.raises(QtrainError, match=r"c\.jsonl is not cached, and fetching it failed"):
        texts("shop/faq")
    hub.go_offline()
    assert texts("shop/faq") == "a.jsonl"
    hub.go_offline(False)
    hub.reset()
    assert texts("shop/faq") == "b.jsonl c.jsonl"


def test_offline_rows_are_not_those_whose_types_datasets_guessed(hub):
    hub.push("shop/faq", {"a.csv": "text\n007\n"}, kind="dataset")
    assert datasets.load_dataset("shop/faq", split="train")[0]["text"] == 7 and texts("shop/faq") == "007"
    hub.go_offline()
    assert texts("shop/faq") == "007"


def test_a_word_in_a_name_hides_no_file_on_the_hub_either(hub):
    hub.push("shop/faq", files(names := "dog-training.jsonl orders.jsonl"), kind="dataset")
    assert texts("shop/faq") == names
    with pytest.raises(QtrainError, match=r"shop/none.*doesn't exist"):
        texts("shop/none")
