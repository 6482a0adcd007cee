"""A data argument with its options, and the readers of lines and of text pairs."""

import logging
import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hf_gpt1_lstm.data import columns
from hf_gpt1_lstm.data.cells import FORMULA_ERROR, STRING_LIST_PATTERN, parse_text, parse_text_list
from hf_gpt1_lstm.data.columns import DEFAULT_OPTIONS, ColumnResolver, Columns, FieldSpec, ReadOptions, SavedColumns
from hf_gpt1_lstm.data.files import InputFile, path_exists
from hf_gpt1_lstm.data.readers import is_table_name, open_file_table
from hf_gpt1_lstm.data.readers.directories import find_files
from hf_gpt1_lstm.data.readers.records import Table, select_fields
from hf_gpt1_lstm.data.readers.rows import Data, Rows, add_file_column, open_object_table, read_resolved_rows
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_argument, format_count, format_values

logger = logging.getLogger(__name__)

TEXT_ALIASES = "sentence", "sentences", "texts", "content", "body", "review", "comment", "tweet"
TEXT_FIELD, CONTEXT_FIELD = FieldSpec("text", aliases=TEXT_ALIASES), FieldSpec("context")
DOCUMENT_TEXT_FIELD = FieldSpec("text", aliases=("word", "words", "region_text", *TEXT_ALIASES))
# Stricter than for labels, since "na", "null" and "None" are words in some language.
MISSING_TARGET = re.compile(rf"NA|N/A|NaN|NULL|<NA>|\\N|{FORMULA_ERROR.pattern}")
SPACES = re.compile(r"[^\S\n]+")  # a tab or a no-break space would be a rare token


@dataclass(frozen=True)
class DataSource:
    """A data argument with the user's options."""

    data: Data
    columns: Columns | None = None
    encoding: str = "utf-8"
    label_base: int | None = None
    keep_columns: bool = False  # fill `Rows.input_columns`, for `predict` to return
    group_by: str | None = None  # the column by whose values `evaluate` groups the rows

    @property
    def name(self) -> str:
        return os.fspath(self.data) if isinstance(self.data, str | os.PathLike) else "The data"

    def get_options(self, split: str, saved_columns: SavedColumns = None, without: str | None = None) -> ReadOptions:
        """`without` is a field that is not read, such as the label."""
        overrides = {name: value for name, value in (self.columns or {}).items() if name != without}
        split = columns.PREDICTION_SPLIT if self.keep_columns else split
        return ReadOptions(overrides, saved_columns, self.encoding, split, self.keep_columns or bool(self.group_by))


@dataclass(frozen=True)
class TextRow:
    """One text to score."""

    text: str
    context: str | None = None  # from a table's `context` column
    columns: dict[str, Any] = field(default_factory=dict)  # the input's columns, and a directory's `file`
    location: tuple[str, int] = field(default=("a row", 0), compare=False, repr=False)  # ("items.csv, line", 12)

    def format_location(self) -> str:
        return " ".join(map(str, self.location))


type TextRowValues = tuple[str, str | None, dict[str, Any], tuple[str, int]]  # faster to create than a `TextRow`
type DocumentColumns = str | int | Sequence[str | int] | None  # names or positions; a string may list several


class DocumentResolver(ColumnResolver):
    """A column that identifies a document is never its text, even if it is named `sentence` or `text`."""

    def __init__(self, fields: Sequence[FieldSpec], options: ReadOptions, document_columns: list[str]) -> None:
        super().__init__([DOCUMENT_TEXT_FIELD, *fields[1:]], options)
        self.document_names = set(map(columns.normalize_name, document_columns))

    def match_header(self, source: str, header: Sequence[str], **options: bool) -> columns.ColumnIndices:
        names = (self.document_names & {columns.normalize_name(cell)} for cell in header)
        masked = [f"{cell} (a document column)" if name else cell for cell, name in zip(header, names, strict=True)]
        return super().match_header(source, header if "text" in self.overrides else masked, **options)


def parse_document_columns(value: DocumentColumns) -> list[str]:
    if value is None:
        return []
    parts = value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
    if not (names := [str(part).strip() for part in parts]) or not all(names):
        raise InputError(f"{format_argument('document_columns', value)} lacks a name. Give NAME or NAME,NAME.")
    return names


def is_pipe(data: Data) -> bool:
    return isinstance(data, str | os.PathLike) and (data == "-" or Path(data).is_fifo())


def read_lines(data: Data | Iterable[str], options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[str]:
    """The lines of plain text, blank ones included, or one item for each row of a table's text column."""
    return (text for text, _, _, _ in _read_texts(data, ColumnResolver([TEXT_FIELD], options)))


def collect_lines(source: DataSource, options: ReadOptions) -> Rows:
    """As `read_lines`, in memory and with each line's input columns."""
    rows = Rows(source.name, {"text": []})
    for text, _, record, location in _read_texts(source.data, ColumnResolver([TEXT_FIELD], options)):
        rows.append(location, [text])
        rows.input_columns.append(record)
    return rows


def read_text_rows(
    source: DataSource, saved_columns: SavedColumns, document_columns: DocumentColumns = None
) -> Iterator[TextRow]:
    """As `read_lines`, with each row's context and input columns."""
    fields = [TEXT_FIELD, CONTEXT_FIELD] if set(source.columns or ()) - {"text"} else [TEXT_FIELD]
    options = replace(source, keep_columns=True).get_options(columns.PREDICTION_SPLIT, saved_columns)
    names = parse_document_columns(document_columns)
    resolver = DocumentResolver(fields, options, names) if names else ColumnResolver(fields, options)
    return (TextRow(*values) for values in _read_texts(source.data, resolver))


def _read_texts(data: Any, resolver: ColumnResolver) -> Iterator[TextRowValues]:
    """Not a generator, so that a missing file raises at the call."""
    if table := open_object_table(data, resolver.options.split):
        return _read_table_texts(table, resolver)
    return (row for file in find_files(os.fspath(data), resolver.options) for row in _read_file_texts(file, resolver))


def _read_file_texts(file: InputFile, resolver: ColumnResolver) -> Iterator[TextRowValues]:
    # The lines of plain text in a directory have the column `file`. Any other document column needs a table.
    has_document_columns = isinstance(resolver, DocumentResolver) and resolver.document_names != {"file"}
    if is_table_name(file.name) or resolver.overrides or has_document_columns:
        with file.buffer_pipe() as buffered_file:
            yield from _read_table_texts(open_file_table(buffered_file, resolver), resolver)
    else:
        prefix = f"{file.name}, line"
        for number, line in enumerate(file.iter_lines(), 1):
            record = add_file_column({"text": line}, file) if resolver.options.keep_columns else {}
            yield line, None, record, (prefix, number)


def _read_table_texts(table: Table, resolver: ColumnResolver) -> Iterator[TextRowValues]:
    (field_columns, rows), prefix = select_fields(table, resolver), f"{table.name}, {table.unit}"
    for number, (text, *contexts), record in rows:
        context = contexts[0] if contexts else find_context(record, (prefix, number), field_columns["text"])
        yield text, context, add_file_column(record, table.file), (prefix, number)


def find_context(record: dict[str, Any], location: tuple[str, int], used_names: Container[str] = ()) -> str | None:
    """The cell in the column `context`, if there is one."""
    names = (name for name in record if columns.normalize_name(str(name)) == "context" and name not in used_names)
    try:
        return next((parse_text(record[name]) for name in names), None)
    except ValueError as error:
        raise InputError(f"{location[0]} {location[1]}: column 'context' {error}.") from None


def read_parallel(data: Data, fields: Sequence[FieldSpec], options: ReadOptions = DEFAULT_OPTIONS) -> Rows:
    """As `read_rows`, for the fields source and target, or source alone. `data` may be `SOURCE,TARGET`."""
    text = os.fspath(data) if isinstance(data, str | os.PathLike) else ""
    if "," not in text or path_exists(text):
        return read_resolved_rows(data, LanguageResolver(fields, options))
    if options.columns:
        raise InputError(f"{text} is two files of plain lines, so {format_argument('columns')} does not apply.")
    # A path may contain commas, so split where most of the two files exist.
    pairs = [(text[: match.start()], text[match.end() :]) for match in re.finditer(r",\s*", text[:4096])]
    files = []
    for name in max(pairs, key=lambda names: sum(map(path_exists, names)), default=[text]):
        files += find_files(name, options)
        if files[-1].relative_path or is_table_name(files[-1].name):
            raise InputError(f"In SOURCE,TARGET each is a file of plain lines, but {name} is a table or a directory.")
    sources, targets = (list(file.iter_lines()) for file in files)
    # Blank lines past the end of the other file do not affect the alignment.
    count = min(len(sources), len(targets))
    if any(map(str.strip, sources[count:] + targets[count:])):
        raise InputError(
            f"{files[0].name} has {format_count(len(sources), 'lines')}, but {files[1].name} has {len(targets):,}. "
            "The files must be aligned line by line."
        )
    if not count:
        raise InputError(f"{text} has no lines. Give files with at least one.")
    values = {spec.name: lines[:count] for spec, lines in zip(fields, (sources, targets), strict=False)}
    prefix = f"{text}, line"
    rows = Rows(text, values, locations=[(prefix, number) for number in range(1, count + 1)])
    if options.keep_columns:
        rows.input_columns = [{"source": sources[index], "target": targets[index]} for index in range(count)]
    return rows


class LanguageResolver(ColumnResolver):
    """`source=de` matches `translation.de`. Of two languages, one that is not named takes the remaining field."""

    def match_keys(self, source: str, keys: Sequence[str]) -> columns.ColumnIndices:
        languages = {key.removeprefix("translation."): key for key in keys if key.startswith("translation.")}
        try:
            return super().match_keys(source, keys)
        except columns.ColumnError:
            if not languages:
                raise
        overrides = {name: [languages.get(key, key) for key in names] for name, names in self.overrides.items()}
        unmatched_fields = [name for name in self.field_names if name not in overrides]
        unused_keys = [[key] for key in languages.values() if [key] not in overrides.values()]
        if unmatched_fields and (len(languages) != 2 or (self.saved_columns and not self.overrides)):
            raise InputError(
                f"The translation column has the languages {format_values(list(languages))}. "
                f"Select two with {format_argument('columns', {'source': 'LANGUAGE', 'target': 'LANGUAGE'})}."
            )
        if not self.overrides:
            first, second = languages
            argument = format_argument("columns", {"source": second})
            logger.warning("Taking %r as the source language. For the other, give %s.", first, argument)
        overrides |= zip(unmatched_fields, unused_keys, strict=False)
        return ColumnResolver(self.fields, ReadOptions(overrides)).match_header(source, keys)


def read_sources(source: DataSource, source_field: FieldSpec, saved_columns: SavedColumns) -> Rows:
    rows = read_parallel(source.data, [source_field], source.get_options("test", saved_columns, without="target"))
    rows.values["source"] = [_join_texts(_parse_cell(text)) for text in rows.values["source"]]
    return rows


def read_pairs(
    source: DataSource, fields: Sequence[FieldSpec], saved_columns: SavedColumns, split: str, parse_lists: bool = True
) -> Rows:
    """The rows that have both a source and a target. A list is a source's sentences, or a target's references.

    With `parse_lists=False`, cells are read as in release 0.2.0, on which its unfinished runs resume.
    """
    rows = read_parallel(source.data, fields, source.get_options(split, saved_columns))
    parse_cell = _parse_cell if parse_lists else lambda cell: [parse_text(cell)]
    sources = [_join_texts(parse_cell(text)) for text in rows.values["source"]]
    references = []
    for index, cells in enumerate(rows.values["target"]):
        try:
            if isinstance(cells, str):  # a line of a plain file
                texts = [cells]
            elif len(cells) > 1:  # several columns are the parts of one text
                texts = [_join_texts(list(map(parse_text, cells)))]
            elif parse_lists and MISSING_TARGET.fullmatch(text := str(cells[0])) and text != sources[index]:
                remedy = f'Empty the cell to skip the row, or write ["{text}"] to keep it'
                raise ValueError(f"{text!r} may be a missing value. {remedy}")
            else:
                texts = parse_cell(cells[0])
        except ValueError as error:
            raise InputError(f"{rows.format_location(index)}: the target {error}.") from None
        references.append([_join_texts([text]) for text in texts if text.strip()])

    side_counts = [bool(text) + bool(texts) for text, texts in zip(sources, references, strict=True)]
    if 2 not in side_counts:
        raise InputError(
            f"{rows.name} has no row with both a source and a target. Check the data and "
            f"{format_argument('columns')}, or use `predict` for data without targets."
        )
    rows.warn_affected((count == 1 for count in side_counts), "were skipped, since their source or target is blank")
    rows.values = {"source": sources, "target": ["".join(texts[:1]) for texts in references], "references": references}
    return rows.select(index for index, count in enumerate(side_counts) if count == 2)


def expand_references(rows: Rows) -> Rows:
    """One row for each reference, which is its `target`."""
    expanded = rows.select(index for index, texts in enumerate(rows.values["references"]) for _ in texts)
    targets = [text for texts in rows.values["references"] for text in texts]
    return replace(expanded, values=expanded.values | {"target": targets})


def list_texts(rows: Rows) -> list[str]:
    """The text to learn a vocabulary from. A source counts once, however many references it has."""
    return [*rows.values["source"], *(text for texts in rows.values["references"] for text in texts)]


def _parse_cell(cell: Any) -> list[str]:
    """A cell's texts. A string is a list only if it spells quoted strings in brackets, so `[1]` stays text."""
    if isinstance(cell, list | tuple | np.ndarray):
        return parse_text_list([cell])
    if isinstance(cell, str) and STRING_LIST_PATTERN.fullmatch(cell.strip()):
        with suppress(ValueError):
            return parse_text_list([cell])
    return [parse_text(cell)]


def _join_texts(texts: list[str]) -> str:
    return SPACES.sub(" ", " ".join(texts)).strip()
