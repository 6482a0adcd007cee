"""Delimited text: CSV and TSV, with the delimiter and the quoting inferred, and fastText's labeled lines."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.util import find_spec, module_from_spec
from itertools import dropwhile
from typing import Any

from hf_gpt1_lstm.data.columns import ColumnResolver
from hf_gpt1_lstm.data.files import MAX_LINE_LENGTH, InputFile
from hf_gpt1_lstm.data.readers.records import Records, Table
from hf_gpt1_lstm.errors import InputError

DELIMITERS = "\t;,|"  # the rarer in prose wins a tie
NO_DELIMITER = "\x1f"  # a delimiter that no text holds
QUOTED_TSV_CELL = re.compile(r' *"[^"]*(?:""[^"]*)*" *|[^"]*')
QUOTED_CELL = re.compile(r'(?<![^\t\n]) *"[^"]*(?:""[^"]*)*"(?![^\t\n])')
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
CR_PLACEHOLDER = "\udc0d"  # decoded text has no surrogates; the parser would end a row at CR


def _load_csv_parser() -> Any:
    """A private instance of the parser's module, since `csv.field_size_limit` applies to the whole process."""
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_LINE_LENGTH)
    return module


csv = _load_csv_parser()


def read_delimited(file: InputFile, resolver: ColumnResolver) -> Table:
    """Skip empty rows, except `""` in a table of one column, which is how pandas writes an empty text."""

    def iter_rows() -> Records:
        width = 0
        for number, raw_cells in read_cells(file, resolver.is_column_name):
            cells, width = [cell.strip() for cell in raw_cells], max(width, len(raw_cells))
            if any(cells) or (cells and width == 1):
                yield number, cells

    return Table(file.name, "line", iter_rows(), file, is_grid=True)


def read_cells(file: InputFile, is_column_name: Callable[[str], bool]) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line number and its cells. `is_column_name` identifies the header."""
    delimiter = _find_delimiter(file, is_column_name)
    if _is_quoted(file, delimiter):
        return _iter_quoted_rows(file, delimiter)
    return enumerate((line.split(delimiter) if line.strip() else [] for line in file.iter_lines()), 1)


def _find_delimiter(file: InputFile, is_column_name: Callable[[str], bool]) -> str:
    sample = [line.replace("\r", " ") for line in file.read_head(200)]
    has_name = [any(map(is_column_name, re.split(f"[{DELIMITERS}]", line))) for line in sample[:2]]
    if sample and is_column_name(sample[0]) and not any(has_name[1:]):
        return NO_DELIMITER
    if file.suffix not in (".csv", ".tsv") and not any(has_name[:1]):
        return "\t"  # in plain text, commas are punctuation unless a header says otherwise

    def compute_regularity(delimiter: str) -> float:
        try:
            rows = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            return 0
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths or (delimiter != default_delimiter and 2 * widths.total() < len(rows)):
            return 0
        return (widths.total() + max(widths.values())) / len(rows)

    default_delimiter = "," if file.suffix == ".csv" else "\t"
    if default_delimiter == "\t" and any("\t" in line for line in sample[:5]):
        return default_delimiter
    best_delimiter = max(DELIMITERS, key=compute_regularity)
    return best_delimiter if compute_regularity(best_delimiter) else default_delimiter


def _is_quoted(file: InputFile, delimiter: str) -> bool:
    """Raw TSV, such as GLUE's, has stray quotes that a CSV parser would take to span many rows."""
    if not any('"' in line for line in file.iter_lines()):
        return False
    body = dropwhile(lambda line: delimiter not in line and line.count('"') % 2 == 0, file.iter_lines())  # titles
    counts = {line.count(delimiter) for line in body if line.strip()}
    has_constant_width = len(counts) == 1
    if delimiter == "\t" and has_constant_width and counts != {0}:
        cells = (cell for line in file.iter_lines() if '"' in line for cell in line.split("\t"))
        return all(map(QUOTED_TSV_CELL.fullmatch, cells)) or _has_multiline_cells(file, max(counts) + 1)
    try:
        for _ in _iter_quoted_rows(file, delimiter):
            pass
    except InputError:
        if delimiter == "\t" or has_constant_width:
            return False
        raise
    return True


def _has_multiline_cells(file: InputFile, width: int) -> bool:
    """Every line has `width` cells, but so may every row, if quoted cells hold both tabs and line breaks."""
    try:
        rows = [(line, cells) for line, cells in _iter_quoted_rows(file, "\t") if len(cells) > 1]
    except InputError:
        return False
    multiline_cells = [(line, cell) for line, cells in rows for cell in cells if "\n" in cell]
    if not multiline_cells or any(len(cells) != width for _, cells in rows):
        return False
    if file.suffix == ".csv":
        return True
    has_stray_quotes = '"' in QUOTED_CELL.sub("", file.read_text())
    # In tokenized text, a space follows a quote.
    if has_stray_quotes or all(cell.startswith(" ") for _, cell in multiline_cells):
        return False
    raise InputError(
        f"{file.name}, line {multiline_cells[0][0]}: a quote opens here and closes on a later line, so these lines are "
        "either one row or several. If they are one, rename the file to .csv. If not, close the quote on its own line."
    )


def _iter_quoted_rows(file: InputFile, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    lines = ((last_line := line).replace("\r", CR_PLACEHOLDER) + "\n" for line in file.iter_lines())
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, [cell.replace(CR_PLACEHOLDER, "\r") for cell in cells] if last_line.strip() else []
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.name}, line {start}: a quoted cell is malformed ({error}). "
            'Put the whole cell in quotes and double each quote inside it: "say ""hi""".'
        ) from error


def is_fasttext(head: list[str]) -> bool:
    return 2 * sum(bool(FASTTEXT_LABEL.search(line)) for line in head) > len(head)


def read_fasttext(file: InputFile, resolver: ColumnResolver) -> Table:
    def parse_line(line: str) -> dict[str, Any]:
        labels, text = FASTTEXT_LABEL.findall(line), FASTTEXT_LABEL.sub("", line).strip()
        return {"label": labels if len(labels) > 1 else "".join(labels), resolver.field_names[0]: text}

    records = ((number, parse_line(line)) for number, line in enumerate(file.iter_lines(), 1) if line.strip())
    return Table(file.name, "line", records, file)
