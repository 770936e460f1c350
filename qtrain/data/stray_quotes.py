"""Tells a table's cell of several lines from rows that lie between two stray quotes. To CSV they are the same."""

from collections.abc import Sequence

from qtrain.errors import QtrainError

_MANY_ROWS = 50
_MOST = 0.8  # of a cell's lines; some rows are ragged


class StrayQuotes:
    """A few lines of a cell may look like rows by chance. They are believed if the file shows elsewhere that whatever
    wrote it quotes such cells."""

    def __init__(self, delimiter: str, width: int, spaced: bool) -> None:
        self._delimiter, self._width = delimiter, width
        self._is_tight = delimiter in ",;" and not spaced  # so a space after one is a sign of prose
        self._doubt: QtrainError | None = None
        self._quotes_on_purpose = False

    def check(self, place: str, lines: Sequence[str], cells: Sequence[str]) -> None:
        """`lines` are those from which one row of `cells` was read."""
        if len(lines) == 1 or not (rows := self._rows_within(lines, cells)):
            self._quotes_on_purpose |= len(lines) > 1 or any(self._delimiter in cell for cell in cells)
            return
        error = QtrainError(
            f'{place}: a cell opens with " and runs on for {len(lines):,} lines, which look like rows of their own. '
            'Write a quote that is text as "" inside a quoted cell. If it is one cell, save the rows as JSON Lines'
        )
        if self._width > 1 and (rows >= _MANY_ROWS or len(cells) < self._width):
            raise error
        self._doubt = self._doubt or error

    def finish(self) -> None:
        if self._doubt and not self._quotes_on_purpose:
            raise self._doubt

    def _rows_within(self, lines: Sequence[str], cells: Sequence[str]) -> int:
        """How many rows the lines would be if their quotes were text; 0 if they would not be rows."""
        has_escapes = any('"' in cell and "\n" in cell for cell in cells)
        is_all_quoted = len(cells) > 1 and "".join(lines).count(f'"{self._delimiter}"') >= len(cells) - 1
        if has_escapes or is_all_quoted:
            return 0
        are_rows = [self._is_row(line) for line in lines if line.strip()]
        enough = max(2 if self._width > 1 else _MANY_ROWS, _MOST * len(are_rows))  # in one column, any line is a row
        return sum(are_rows) if lines[0].count(self._delimiter) < self._width and sum(are_rows) >= enough else 0

    def _is_row(self, line: str) -> bool:
        cells = line.split(self._delimiter)
        is_filled = sum(bool(cell.strip()) for cell in cells) >= min(2, self._width)
        return len(cells) == self._width and is_filled and not (self._is_tight and f"{self._delimiter} " in line)
