"""Where a command finds its data, and how it reads it."""

import codecs
import re
from dataclasses import dataclass
from datetime import date

from qtrain.data.columns import Columns
from qtrain.errors import QtrainError
from qtrain.settings.checks import require_at_least
from qtrain.settings.model import ModelSettings

Sources = str | list[str] | None


def each_of(sources: Sources) -> list[str]:
    return [sources] if isinstance(sources, str) else sources or []


def held_out_share(eval_split: object) -> float:
    """0 for a split's name, which may be a whole number such as a year."""
    if not (found := re.fullmatch(r"(-?\d*[.,]\d+|\d+(?=\s*%)|\d(?:\.\d+)?e-\d+)\s*(%?)", str(eval_split).strip())):
        return 0.0
    if not 0 < (share := float(found[1].replace(",", ".")) / (100 if found[2] else 1)) < 1:
        raise QtrainError(f"eval_split is {eval_split}, but a share must be above 0 and below 1")
    return share


@dataclass(kw_only=True)
class DataSettings(ModelSettings):
    data: Sources = None
    """A .jsonl, .json, .csv, .tsv, .parquet or .txt file, a glob, a folder or a Hub data set. Repeat the flag for
    several. By default a small bundled task."""
    data_subset: str | None = None
    """The Hub data set's configuration, if it has several."""
    data_split: str = "train"
    """The Hub data set's split."""
    columns: dict[str, str] | str | None = None
    """Which column is which, if the data has names of its own, as in question=Frage,answer=Antwort."""
    encoding: str = "utf-8-sig"
    """Of text files. The default reads UTF-8 with or without a byte-order mark."""
    chat_template: str | None = None
    """A Jinja file, or a model whose chat template to use in place of this model's."""
    template_date: str | None = None
    """The date that a chat template prints, as YYYY-MM-DD. By default today; a resumed run keeps its own."""
    max_length: int | None = None
    """Tokens in a row of a batch; longer examples are cut. By default none is cut, and shorter ones are packed into
    rows of 1024, or of 256 for the bundled task."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, 2, "max_length")
        for name in ("data", "eval_data"):
            if isinstance(sources := getattr(self, name, None), list) and not (sources and all(sources)):
                raise QtrainError(f"{name} is empty")
        Columns(self.columns)
        if self.columns and not (self.data or getattr(self, "eval_data", None)):
            raise QtrainError("columns is set, but there is no data for it to describe; pass --data")
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise QtrainError(f"encoding is {self.encoding!r}, which is no text encoding that Python knows") from error
        if codecs.lookup(self.encoding).name == "utf-8":
            self.encoding = "utf-8-sig"
        try:
            self.template_date = str(date.fromisoformat(self.template_date or str(date.today())))
        except ValueError as error:
            raise QtrainError(f"template_date is {self.template_date!r}, not a date as YYYY-MM-DD") from error
