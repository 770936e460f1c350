import csv
import gzip
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from qtrain import QtrainError
from qtrain.data.rows import understand
from qtrain.data.sources import read_rows

PAIRS = [
    ("None", "null"),
    ("N/A", "007"),
    ("2024-01-02", "1.50"),
    ("a\u2028b\x85c", 'Café, "au" lait;\n\n\tplease '),
    ("NaN", "TRUE"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def pairs(source, **options):
    chats = [understand(row.fields) for row in read_rows(str(source), **options)]
    return [tuple(message["content"] for message in chat.messages) for chat in chats]


def write_table(path, header=("question", "answer"), above=(), encoding="utf-8", extra=(), **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([*above, header, *([*pair, *extra] for pair in PAIRS), [], ["", ""]])
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", LINES),
        ("ROWS.JSONL", "\ufeff" + LINES.replace("}\n", "}\r\n\r\n")),
        ("rows.json", LINES),
        ("rows.jsonl", json.dumps(ROWS, indent=2)),
        ("rows.jsonl", LINES.replace("\n", "\n\ufeff")),
        ("rows.json", "".join(json.dumps(row | {"tags": ["a"]}, indent=2) for row in ROWS)),
        ("rows.json", json.dumps(ROWS, indent=2)),
        ("rows.json", json.dumps({"version": 1, "data": ROWS})),
    ],
)
def test_json_keeps_text_as_it_is(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert pairs(tmp_path / name) == PAIRS


def test_json_numbers_are_the_text_that_was_typed(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"question": 12, "answer": 1.50}\n{"question": 0, "answer": false}')
    assert pairs(tmp_path / "rows.jsonl") == [("12", "1.50"), ("0", "false")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lineterminator": "\n", "quoting": csv.QUOTE_ALL},
        {"delimiter": ";", "encoding": "utf-8-sig"},
        {"delimiter": "\t"},
        {"header": (" Question", "ANSWER ")},
        {"above": [["Questions, exported today"], []]},
        {"above": [["Text"], *[[]] * 30], "delimiter": ";"},
        {"header": ("question", "answer", "id", ""), "extra": ("7", "")},
    ],
)
def test_tables_as_people_save_them(options, tmp_path):
    assert pairs(write_table(tmp_path / "rows.csv", **options)) == PAIRS


@pytest.mark.parametrize(("header", "answer"), [("question, answer", "b"), ("question,answer", " b")])
def test_a_space_after_the_delimiter_follows_the_header(header, answer, tmp_path):
    (tmp_path / "rows.csv").write_text(f"{header}\na, b")
    assert pairs(tmp_path / "rows.csv") == [("a", answer)]


def test_another_encoding_must_be_named(tmp_path):
    path = write_table(tmp_path / "rows.csv", encoding="utf-16")
    with pytest.raises(QtrainError, match="--encoding"):
        pairs(path)
    assert pairs(path, encoding="utf-16") == PAIRS


def test_a_cell_longer_than_the_csv_modules_limit(tmp_path):
    (tmp_path / "rows.csv").write_text("question,answer\nq," + "a" * 200_000)
    assert pairs(tmp_path / "rows.csv") == [("q", "a" * 200_000)]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert pairs(tmp_path / "rows.parquet") == PAIRS


def test_parquet_gives_each_tool_call_only_its_own_arguments(tmp_path):
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"a": "x"}, {"b": 2})]
    rows = [
        {
            "messages": [
                {"role": "user", "content": "?"},
                {"role": "assistant", "content": None, "tool_calls": [call]},
            ],
            "tools": [{"name": "f", "parameters": {name: {"type": "any"} for name in call["function"]["arguments"]}}],
        }
        for call in calls
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert [understand(row.fields) for row in read_rows(str(tmp_path / "rows.parquet"))] == list(map(understand, rows))


def test_a_cell_that_looks_like_a_header_is_a_cell(tmp_path):
    (tmp_path / "rows.csv").write_text('text\n"A table:\nquestion,answer\n1,2"\n')
    assert [row.fields for row in read_rows(str(tmp_path / "rows.csv"))] == [{"text": "A table:\nquestion,answer\n1,2"}]


def plain_rows(mark, count):
    return [f"Size of pipe {number}?{mark}About {number} mm" for number in range(count)]


@pytest.mark.parametrize(("suffix", "mark"), [("tsv", "\t"), ("csv", ","), ("csv", ";")])
@pytest.mark.parametrize("between", [0, 3, 400])
@pytest.mark.parametrize(("opens", "closes"), [('Who?{}"Bob', 'Size?{}12"'), ('"Who?{}Bob', 'Size?{}12"')])
def test_rows_between_two_stray_quotes_are_not_taken_for_a_cell(suffix, mark, between, opens, closes, tmp_path):
    lines = [f"question{mark}answer", f"Hi{mark}Hello", opens, *plain_rows(mark, between), closes, f"Bye{mark}Bye"]
    (path := tmp_path / f"rows.{suffix}").write_text("\n".join(line.format(mark) for line in lines))
    with pytest.raises(QtrainError, match=f"line 3: a cell opens with . and runs on for {between + 2} lines"):
        pairs(path)


def test_many_swallowed_rows_are_noticed_beside_real_quoted_cells_and_in_one_column(tmp_path):
    swallowed = ['Who?,"Bob', *plain_rows(",", 90), "ragged", "", 'Size?,12"']
    (tmp_path / "a.csv").write_text("\n".join(["question,answer", 'Hi,"Hello,\nyou"', *swallowed]))
    (tmp_path / "b.csv").write_text(
        "\n".join(["text", "Hi", "Hello", *swallowed]).replace("Who?,", "").replace(",", " ")
    )
    for name in ("a.csv", "b.csv"):
        with pytest.raises(QtrainError, match=f"{name}, line 4: a cell opens"):
            pairs(tmp_path / name)


@pytest.mark.parametrize("mark", [",", "\t"])
@pytest.mark.parametrize(
    "answers",
    [
        ["Dear Ann\nThanks, Bob"],
        ["Capitals:\n" + "Oslo, Norway\n" * 80],
        ["A poem\n" + "and so it goes,\n" * 80],
        ["def f():\n" + "\tpass\n" * 80],
        ["name{0}age\n" + "Ann{0}3\n" * 80],
        ["Here:\nname{0}age\nAnn{0}3", "Two\nlines"],
        ['The "table":\n' + "Ann{0}3\n" * 80],
    ],
    ids=["letter", "list", "poem", "code", "table", "short table among quoted cells", "table with escaped quotes"],
)
def test_real_cells_of_several_lines_are_read_whole(mark, answers, tmp_path):
    written = [("Hi", "Hello"), *(("Write it", answer.format(mark)) for answer in answers)]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=mark).writerows([("question", "answer"), *written])
    assert pairs(tmp_path / "rows.csv") == written


def test_plain_text_is_one_document(tmp_path):
    (tmp_path / "book.txt").write_bytes("\ufeffOne\r\n\r\nTwo\r\n \r\n".encode())
    assert ["".join(row.fields.pieces) for row in read_rows(str(tmp_path / "book.txt"))] == ["One\n\nTwo"]


@pytest.mark.parametrize("suffix", ["jsonl.gz", "zip", "csv", "jsonl", "parquet"])
def test_a_data_set_with_splits_keeps_text_too(suffix, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (folder := tmp_path / "set").mkdir()
    for split in ("train", "test"):
        path = folder / f"{split}.{suffix}"
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
        elif suffix == "csv":
            write_table(path)
        elif suffix == "zip":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("rows/all.jsonl", LINES)
                archive.writestr("rows/none.jsonl", "")
                archive.writestr("README.txt", "Not a row.")
        else:
            path.write_bytes((gzip.compress if suffix.endswith("gz") else bytes)(LINES.encode()))
    assert pairs(folder, split="test") == PAIRS
    with pytest.raises(QtrainError, match="validation"):
        pairs(folder, split="validation")
    if suffix == "jsonl.gz":
        path.write_bytes(gzip.compress(LINES.splitlines()[0].encode()))
        assert pairs(folder, split="test") == PAIRS[:1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b",}', "a.jsonl, line 3: not valid JSON"),
        pytest.param("a.jsonl", "[" * 100_000, "nested too deeply", id="nested"),
        ("a.json", '[{"text": "a"},\n {"text": b}]', "a.json, line 2: not valid JSON at column 11"),
        ("a.json", '[{"text": "a"}', "a.json, line 1: not valid JSON at column 15"),
        ("a.json", '[\n{"text": "a", "text": "b"}]', "a.json, line 2: the key 'text' comes twice"),
        ("a.json", '{"train": [], "test": []}', "several lists"),
        ("a.csv", "question,answer\nq,a\nwell, so,what", "line 3: 3 cells under 2 columns"),
        ("a.csv", 'question,answer\nq,"never closed\nq,a\n', "line 2: unexpected end of data"),
        ("a.csv", "question,answer,Answer\n1,2,3", "two columns are named answer"),
        ("a.csv", "ask,reply\nq,a", "no header row.*question and answer"),
        ("a.csv", "id,type,content\n1,text,Hello\n2,code,x", "no header row"),
        ("a.parquet", "not parquet", "not a readable Parquet file"),
        ("a.xlsx", "", r"must end in one of .*\.csv"),
    ],
)
def test_a_bad_file_gets_its_line_and_cause(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(QtrainError, match=message):
        list(read_rows(str(tmp_path / name)))


def test_a_table_holds_a_prompt_and_a_completion_that_are_chats(tmp_path):
    asked, answer = (json.dumps([{"role": role, "content": role}]) for role in ("user", "assistant"))
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), (asked, answer), ("Print it: ", answer)])
    chat, raw = (understand(row.fields) for row in read_rows(str(tmp_path / "rows.csv")))
    assert [turn["content"] for turn in chat.messages] == ["user", "assistant"] and raw.completion == answer


def test_a_folder_of_text_files_holds_a_document_in_each(tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "train.txt").write_text("Café\nau lait", "cp1252")
    assert ["".join(row.fields.pieces) for row in read_rows(str(tmp_path), "cp1252")] == ["Café\nau lait"]


def test_a_data_set_that_was_saved_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path)
    assert pairs(tmp_path, split="test") == pairs(tmp_path / "test") == PAIRS
    with pytest.raises(QtrainError, match="train"):
        pairs(tmp_path)


@pytest.mark.parametrize("kind", [None, "numpy", "pandas"])
def test_the_format_that_a_data_set_was_saved_in_changes_nothing(kind, tmp_path):
    table = pyarrow.Table.from_pylist(ROWS).append_column("score", pyarrow.array([0.5] * len(ROWS), "float32"))
    pytest.importorskip("datasets").Dataset(table).with_format(kind, ["question", "answer"]).save_to_disk(tmp_path)
    assert pairs(tmp_path) == PAIRS


@pytest.mark.parametrize("kind", ["float16", "float32", "float64"])
def test_a_float_of_any_width_prints_as_it_was_typed(kind, tmp_path):
    answers = pyarrow.array([0.1, 12.7, 4112, None, float("nan")]).cast(kind)
    table = pyarrow.table({"prompt": list("abcde"), "completion": answers})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    pytest.importorskip("datasets").Dataset(table).save_to_disk(tmp_path / "saved")
    for source in ("a.parquet", "saved"):
        rows = [understand(row.fields) for row in read_rows(str(tmp_path / source))]
        assert [row and row.completion for row in rows] == ["0.1", "12.7", "4112.0", None, None]


def test_a_parquet_value_that_python_cannot_hold_is_named(tmp_path):
    table = pyarrow.table({"text": ["a"], "when": pyarrow.array([2**62], pyarrow.timestamp("ms"))})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    with pytest.raises(QtrainError, match="not a readable Parquet file"):
        pairs(tmp_path / "rows.parquet")
