"""The columns that qtrain knows, the layouts that they form, and a user's own names for them."""

from collections.abc import Iterable, Mapping

from qtrain.errors import QtrainError

Layout = tuple[str, ...]

# In order of preference: Alpaca's files, for one, also carry the rendered row as `text`.
_LAYOUTS: list[Layout] = [
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("prompt", "output"),
    ("input", "output"),
    ("text",),
    ("input_ids",),
]
MASKS = ("completion_mask", "assistant_masks")  # of the tokens that are trained
BESIDE_IDS = ("labels", "attention_mask", "position_ids", "seq_lengths", *MASKS)
DETAILS = ("input", "context")  # these follow a question
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
HISTORY, OPTIONS = "history", "chat_template_kwargs"
SETTING = (*SYSTEM, *TOOLS, HISTORY, OPTIONS)  # what a chat or an exchange takes place in
OPTIONAL = DETAILS + SETTING + BESIDE_IDS
_USUAL = "text; or prompt and completion; or question and answer; or instruction, input and output; or messages"
_EXAMPLE = "question=Frage,answer=Antwort"


def column_name(name: object) -> str:
    """A byte-order mark ends up inside the first name when a tool that knew nothing of it converted the file."""
    return "_".join(str(name).replace("\ufeff", "").strip().strip('"').casefold().split())


class Columns:
    """`setting` says which of the user's columns stands for each known one."""

    def __init__(self, setting: str | Mapping[str, str] | None = None) -> None:
        if isinstance(setting, str):
            pairs = [pair.partition("=")[::2] for pair in setting.split(",")]
        else:
            pairs = list((setting or {}).items())
        self._theirs = {column_name(ours): theirs.strip() for ours, theirs in pairs}
        self._ours = {column_name(theirs): ours for ours, theirs in self._theirs.items()}
        if "" in self._ours or len(self._ours) < len(pairs):
            raise QtrainError(f"columns is {setting!r}, but must pair each name with one column, as in {_EXAMPLE}")
        self._layouts = [layout for layout in _LAYOUTS if set(layout) >= self._theirs.keys() - OPTIONAL]
        if not self._layouts:
            raise QtrainError(f"columns names {', '.join(self._theirs)}, but what comes before = must be of: {_USUAL}")

    @property
    def are_usual(self) -> bool:
        return not self._theirs

    @property
    def advice(self) -> str:
        if self._theirs:
            wanted = " and ".join(self._theirs.get(name, name) for name in self._layouts[0])
            return f"With --columns as given, it needs {wanted}"
        return f"Name the columns {_USUAL}. Or say which is which, as in --columns {_EXAMPLE}"

    def meaning(self, name: object) -> str | None:
        """The name that qtrain goes by; None for a column in whose place the user has put another."""
        plain = column_name(name)
        return self._ours.get(plain, None if plain in self._theirs else plain)

    def layout_of(self, names: Iterable[object]) -> Layout | None:
        meanings = set(map(self.meaning, names))
        return next((layout for layout in self._layouts if meanings.issuperset(layout)), None)

    def absent_from(self, names: Iterable[object]) -> set[str]:
        """Those that the user named."""
        meanings = set(map(self.meaning, names)) if self._theirs else set()
        return {theirs for ours, theirs in self._theirs.items() if ours not in meanings}


USUAL_COLUMNS = Columns()
