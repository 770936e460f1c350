import pytest

from qtrain import QtrainError
from qtrain.data.columns import Columns
from qtrain.data.encoding import Encoder
from qtrain.data.examples import read_examples
from qtrain.data.rows import Completion, Document, Row, understand
from qtrain.settings import DataSettings
from support.tokenizer import tiny_tokenizer

ROW = {"prompt": "a", "completion": "b", "Notes": "c"}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("completion=notes", Completion("a", "c")),
        ("prompt=completion,completion=prompt", Completion("b", "a")),
        ({"text": "NOTES"}, Document(("c",))),
        ("question=prompt,answer=completion,system=Notes", understand({"question": "a", "answer": "b", "system": "c"})),
    ],
)
def test_named_columns_come_before_the_usual_ones(setting, expected):
    assert understand(ROW, Columns(setting)) == expected


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("Frage,Antwort", "must pair each name with one column"),
        ("question=a,answer=A", "must pair"),
        ("question=a,question=b", "must pair"),
        ("Frage=question", "names frage, but what comes before ="),
        ("question=a,completion=b", "what comes before ="),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused_at_once(setting, message):
    with pytest.raises(QtrainError, match=message):
        DataSettings(data="rows.csv", columns=setting)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("completion=Ntoes", "line 1: .* it needs prompt and Ntoes"), ("system=Ntoes", "names Ntoes, but no row has")],
)
def test_a_misspelt_column_is_never_passed_over(setting, message):
    with pytest.raises(QtrainError, match=message):
        read_examples("data", [Row("line 1", ROW)], Encoder(tiny_tokenizer()), 16, columns=Columns(setting))
