"""From a table's records to one value for each field: header detection, column selection and split filtering."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain, islice, repeat
from typing import Any

from hf_gpt1_lstm.data import columns
from hf_gpt1_lstm.data.cells import FIELD_PARSERS, get_class_name, is_stored_image, parse_number, restore_numbers
from hf_gpt1_lstm.data.columns import ColumnError, ColumnIndices, ColumnResolver, is_split_name, split_words
from hf_gpt1_lstm.data.files import InputFile
from hf_gpt1_lstm.data.readers.images import is_image_name
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_argument, format_count, format_values

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 1000  # from which the columns are inferred
MAX_TITLE_ROWS = 20
MAX_COLUMN_DEPTH = 8
MAX_SPLIT_VALUES = 20  # a column with more distinct values holds data
MISSING: Any = object()
RESULT_COLUMNS = {"prediction", "logprob"}
SPLIT_COLUMN_NAME = re.compile(r"(.* )?((data)?split|set|subset|partition|fold)( name| type)?")
FLAG_SPLITS = {"true": "test", "1": "test", "yes": "test", "false": "train", "0": "train", "no": "train"}
HEADER_CELL_PATTERNS = re.compile(r"[\w#-]{1,30}"), re.compile(r"[\w#-]{1,30}( [\w#-]{1,30}){0,2}")

type Key = tuple[Any, ...]  # the path to a cell: an index, or the keys of nested dicts
type Records = Iterator[tuple[int, Any]]  # each with its line, row or item number
type FieldRow = tuple[int, list[Any], dict[str, Any]]  # a number, the fields' values, and the input columns if kept


@dataclass
class Table:
    """What the reader of a format returns. Its records are dicts, sequences in field order, or strings."""

    name: str
    unit: str  # what the records' numbers count: "line", "row" or "item"
    records: Records
    file: InputFile | None = None
    is_grid: bool = False  # the records are lists of strings, and may include titles and a header
    class_names: Mapping[str, list[str]] | None = None  # for each column that is a ClassLabel
    is_split_selected: bool = False  # by a key or by the user, so a split column does not apply
    is_python_list: bool = False  # its strings and tuples have no columns

    def get_class_names(self, column: str) -> list[str]:
        return (self.class_names or {}).get(column, [])


@dataclass
class Layout:
    """The columns of a table, and the indices of each field's."""

    records: Records  # validated, and without titles or a header
    names: list[str]
    keys: list[Key]
    indices: ColumnIndices
    get_columns: Callable[[Any], dict[str, Any]]


def select_fields(table: Table, resolver: ColumnResolver) -> tuple[dict[str, list[str]], Iterator[FieldRow]]:
    """Return each field's column names, and the rows of the requested split."""
    head = list(islice(table.records, SAMPLE_ROWS))
    if not head:
        return {}, iter(())
    sample = [record for _, record in head]
    infer_layout = _infer_dict_layout if isinstance(sample[0], Mapping) else _infer_tuple_layout
    table = replace(table, records=chain(head, table.records))
    layout = (_infer_grid_layout if table.is_grid else infer_layout)(table, sample, resolver)
    field_columns = {name: [layout.names[index] for index in indices] for name, indices in layout.indices.items()}
    result_columns = RESULT_COLUMNS.intersection(layout.names).difference(*field_columns.values())
    if result_columns and table.file and table.file.relative_path:
        raise InputError(
            f"{table.name} has the column {min(result_columns)!r}, so it may be an output of `predict` or `score`. "
            "Move it out of the directory, or name the file itself to read it."
        )
    split, selector = resolver.options.split, table.file.selector if table.file else None
    reads_all_rows = selector == columns.SELECT_ALL or (split == columns.PREDICTION_SPLIT and not selector)
    if not (table.is_split_selected or reads_all_rows):
        layout = replace(layout, records=_filter_split(table, layout, split, selector))
    return field_columns, _parse_records(table, layout, resolver)


def _parse_records(table: Table, layout: Layout, resolver: ColumnResolver) -> Iterator[FieldRow]:
    field_columns = [
        (value_type, indices, [layout.keys[i] for i in indices], table.get_class_names(layout.names[indices[0]]))
        for value_type, indices in zip(resolver.value_types, layout.indices.values(), strict=True)
    ]
    for number, record in layout.records:
        values: list[Any] = []
        for value_type, indices, keys, class_names in field_columns:
            cells = [_get_cell(record, key) for key in keys]
            try:
                required = cells if value_type in ("text", "cells") else () if value_type == "label" else cells[:1]
                if any(cell is MISSING for cell in required):
                    raise ValueError("is missing. Complete the row or remove it")
                cells = [None if cell is MISSING else cell for cell in cells]
                if class_names:
                    cells[0] = get_class_name(cells[0], class_names)
                values.append(FIELD_PARSERS[value_type](cells))
            except ValueError as error:
                column = ",".join(layout.names[index] for index in indices)
                raise InputError(f"{table.name}, {table.unit} {number}: column {column!r} {error}.") from None
        yield number, values, layout.get_columns(record) if resolver.options.keep_columns else {}


def _get_cell(value: Any, path: Key) -> Any:
    for depth, key in enumerate(path):
        if isinstance(value, list | tuple):
            if isinstance(key, int):
                return value[key] if key < len(value) else MISSING
            items = [_get_cell(item, path[depth:]) if isinstance(item, Mapping) else MISSING for item in value]
            return MISSING if any(item is MISSING for item in items) else items
        if not isinstance(value, Mapping) or key not in value:
            return MISSING
        value = value[key]
    return value


# Layouts


def _infer_dict_layout(table: Table, sample: list[Any], resolver: ColumnResolver) -> Layout:
    keys = list(dict.fromkeys(key for record in sample for key in _iter_leaf_keys(record)))
    # A null or an empty list in one record is no column if other records have keys under it.
    parents = {key[:length] for key in keys for length in range(len(key))} | {()}
    keys = [key for key in keys if key not in parents]
    names = [".".join(map(str, key)) for key in keys]

    def get_columns(record: Any) -> dict[str, Any]:
        return restore_numbers(dict(record)) if isinstance(record, Mapping) else {}

    return Layout(table.records, names, keys, resolver.match_keys(table.name, names), get_columns)


def _iter_leaf_keys(value: Any, path: Key = ()) -> Iterator[Key]:
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        value = value[0]
    if isinstance(value, Mapping) and len(path) < MAX_COLUMN_DEPTH and not is_stored_image(value):
        for key, child in value.items():
            yield from _iter_leaf_keys(child, (*path, key))
    else:
        yield path


def _infer_tuple_layout(table: Table, sample: list[Any], resolver: ColumnResolver) -> Layout:
    """Values are in field order, unless the overrides give positions."""
    names = resolver.field_names
    indices = {name: [index] for index, name in enumerate(names)}
    if resolver.overrides:
        width = len(sample[0]) if isinstance(sample[0], list | tuple) else 1
        names = (names + [str(index + 1) for index in range(len(names), width)])[:width]
        indices = resolver.match_header(table.name, names)
    max_width = len(names) + ("label" not in resolver.value_types)  # a label that is not read may follow

    def iter_records() -> Records:
        for number, record in table.records:
            cells = record if isinstance(record, list | tuple) else (record,)
            if not resolver.overrides and not len(names) <= len(cells) <= max_width:
                raise InputError(
                    f"{table.name}, {table.unit} {number} has {format_count(len(cells), 'values')}. "
                    f"Give each row as ({', '.join(names)}), or as a dict with those keys."
                )
            yield number, cells

    def get_columns(cells: Any) -> dict[str, Any]:
        output_names = [] if table.is_python_list else _name_columns([], len(cells), indices)
        return dict(zip(output_names, map(restore_numbers, cells), strict=False))

    return Layout(iter_records(), names, [(index,) for index in range(len(names))], indices, get_columns)


def _infer_grid_layout(table: Table, sample: list[Any], resolver: ColumnResolver) -> Layout:
    header_index, indices = _find_header(table.name, sample, resolver)
    start, header = (0, []) if header_index is None else (header_index + 1, sample[header_index])
    if header_index:
        logger.warning("Skipping %s above the header of %s.", format_count(header_index, "rows"), table.name)
    max_width = max(map(len, sample))
    width = len(header) if header else Counter(map(len, sample)).most_common(1)[0][0]
    if not header and {"texts", "references"}.intersection(resolver.value_types):
        width = max_width
    # A name that would not match its column again is saved as a position.
    names = [str(index + 1) for index in range(max_width)]
    for index, name in enumerate(header):
        if name and not name.isdecimal() and header.count(name) == 1:
            names[index] = name
    output_names = _name_columns(header, width if header else max_width, indices)
    if len(sample) < SAMPLE_ROWS:  # a trailing delimiter makes a column without a name or values
        del output_names[max((index + 1 for row in sample for index, cell in enumerate(row) if cell), default=1) :]

    def iter_records() -> Records:
        for number, cells in islice(table.records, start, None):
            if any(cells[width:]):
                raise InputError(
                    f"{table.name}, {table.unit} {number} has {len(cells)} cells, but the table has "
                    f"{format_count(width, 'columns')}. Put double quotes around any text that holds the delimiter."
                )
            if cells != header or width == 1:  # concatenated files repeat their header
                yield number, cells

    def get_columns(cells: list[str]) -> dict[str, Any]:
        return dict(zip(output_names, chain(map(str, cells), repeat("")), strict=False))

    return Layout(iter_records(), names, [(index,) for index in range(max_width)], indices, get_columns)


def _name_columns(header: list[str], width: int, field_indices: ColumnIndices) -> list[str]:
    """Unique names for output. A column without a header takes its field's name or its position."""
    field_names = {indices[0]: name for name, indices in field_indices.items() if len(indices) == 1}
    names: dict[str, None] = {}
    for index in range(width):
        name = header[index] if header and header[index] else field_names.get(index, str(index + 1))
        while name in names:
            name = f"{name}_{index + 1}"
        names[name] = None
    return list(names)


# Header detection


def _find_header(source: str, rows: list[list[str]], resolver: ColumnResolver) -> tuple[int | None, ColumnIndices]:
    """Return the index of the header among `rows`, or None, and each field's columns."""
    start = _count_title_rows(rows)
    is_single_column = not any(any(row[1:]) for row in rows)
    for index in [*range(start, min(len(rows), MAX_TITLE_ROWS)), *range(start)]:
        row = rows[index]
        try:
            indices = resolver.match_header(source, row, use_saved_positions=False)
        except ColumnError:
            continue
        name_count = sum(resolver.is_column_name(row[column]) for column in chain(*indices.values()))
        # One name is weak evidence: a label such as "question" is also a column name.
        if name_count == 1 and (index != start or resolver.has_positions):
            is_among_data = index > start and resolver.has_positions and len(row) <= len(rows[start])
            if is_among_data or _is_data_row(row, rows):
                continue
        if name_count and index and is_single_column:  # a title is indistinguishable from a row
            raise ColumnError(
                f"{source} has one column, and {format_values(row)} below its first row may be a header or data. "
                "Put a header on the first line."
            )
        if name_count:
            return index, indices

    first_row, names = rows[start], resolver.field_names
    has_image = "image" in resolver.value_types and any(map(is_image_name, first_row))
    is_header = not has_image and _is_header(first_row, rows[start + 1 :], resolver)
    if is_header and is_single_column:  # no other column confirms it
        is_header = None
    try:
        indices = resolver.match_header(source, first_row + [""] * (max(map(len, rows)) - len(first_row)))
        if is_header is None and not resolver.overrides:  # the model's training file had no header
            is_header = False
    except ColumnError:
        # Without a header, one text column for each field is in field order. Unread captions may follow an image.
        is_in_order = {"texts", "label"}.isdisjoint(resolver.value_types) and len(first_row) == len(names)
        is_in_order |= resolver.value_types == ["image"] and is_image_name(first_row[0])
        if resolver.overrides or not is_in_order or (len(first_row) > 1 and is_header is not False):
            raise
        indices = {name: [index] for index, name in enumerate(names)}
    if is_header is None:
        raise ColumnError(
            f"{source} starts with {format_values(first_row)}, which may be a header or data. If it is a header, "
            f"name its columns, as in {format_argument('columns', {names[0]: 'NAME'})}. "
            f"If not, add a header line, such as {','.join(names)!r}."
        )
    if is_header and not any(map(resolver.is_column_name, first_row)):
        logger.warning("Taking %s as the header of %s.", format_values(first_row), source)
    return start if is_header else None, indices


def _count_title_rows(rows: list[list[str]]) -> int:
    """A title fills one cell, whereas most rows of a table fill several."""
    is_wide = [sum(map(bool, row)) > 1 for row in rows]
    count = is_wide.index(True) if any(is_wide[:MAX_TITLE_ROWS]) else 0
    return count if 2 * sum(is_wide[count:]) > len(rows) - count else 0


def _is_header(first_row: list[str], rows: list[list[str]], resolver: ColumnResolver) -> bool | None:
    """None if `first_row` differs from `rows` but could still be data."""
    if _is_data_row(first_row, rows):
        return False
    counts = [Counter(row[i] for row in rows if i < len(row) and row[i]) for i, cell in enumerate(first_row) if cell]
    has_numeric_column = any(column and None not in map(parse_number, column) for column in counts)
    if has_numeric_column or any(map(resolver.is_column_name, first_row)):
        return True
    # In a categorical column every value repeats, and that of `first_row` does not.
    categorical_sizes = [column.total() for column in counts if column and min(column.values()) > 1]
    for pattern in HEADER_CELL_PATTERNS:
        is_match, *other_matches = (all(map(pattern.fullmatch, filter(None, row))) for row in (first_row, *rows))
        if is_match:
            return True if categorical_sizes else None if 2 * sum(other_matches) < len(rows) else False
    return None if max(categorical_sizes, default=0) >= 20 else False


def _is_data_row(row: list[str], rows: list[list[str]]) -> bool:
    """Whether a cell is a number or repeats in its column. A repeated header does not count."""
    others = [other for other in rows if other != row]
    return any(
        parse_number(cell) is not None or any(other[index : index + 1] == [cell] for other in others)
        for index, cell in enumerate(row)
        if cell
    )


# Split columns


def _filter_split(table: Table, layout: Layout, split: str, selector: str | None) -> Records:
    """Select records by a column named like `split`. Any other column selects only the user's `selector`."""
    head = list(islice(layout.records, SAMPLE_ROWS))
    records = chain(head, layout.records)
    field_indices = set(chain(*layout.indices.values()))
    keys = {name: layout.keys[index] for index, name in enumerate(layout.names) if index not in field_indices}

    def get_value(record: Any, column: str) -> str:
        value = _get_cell(record, keys[column])
        if isinstance(value, int) and 0 <= value < len(class_names := table.get_class_names(column)):
            return class_names[value]
        return str(value).strip() if isinstance(value, str | int) else ""

    def get_distinct_values(batch: Sequence[tuple[int, Any]], column: str) -> set[str]:
        if table.is_grid:  # several times faster
            index = keys[column][0]
            return {cells[index] for _, cells in batch if index < len(cells)}
        return {get_value(record, column) for _, record in batch}

    samples = {column: get_distinct_values(head, column) for column in keys}
    candidates = [column for column, values in samples.items() if any(map(_parse_split_value, values))]
    matches = [column for column in candidates if SPLIT_COLUMN_NAME.fullmatch(" ".join(split_words(column)))]
    if selector and not matches:
        matches = [column for column, values in samples.items() if selector in values] or candidates
        if not matches:
            raise InputError(f"{table.name} has no split column, so @{selector} does not apply. Remove it.")
        matches.sort(key=lambda column: len(samples[column]))
    if matches:
        values = ((get_value(record, matches[0]), number, record) for number, record in records)
        yield from _select_records(table, values, matches[0], split, selector)
        return
    # No column applies. The sample may end within one split, so every record is checked.
    for batch in batched(records, SAMPLE_ROWS, strict=False):
        samples = {column: values | get_distinct_values(batch, column) for column, values in samples.items()}
        samples = {column: values for column, values in samples.items() if len(values) <= MAX_SPLIT_VALUES}
        yield from batch
    for column, sample in samples.items():
        is_flag = is_split_name(" ".join(word for word in split_words(column) if word not in ("is", "in")))
        splits = {FLAG_SPLITS.get(value.lower()) if is_flag else _parse_split_value(value) for value in sample}
        if "train" in splits and splits - {"train", None}:
            raise InputError(
                f"Column {column!r} of {table.name} ({format_values(sorted(sample))}) may assign rows to splits, "
                f"but only a column named 'split' is applied automatically. {_format_split_remedy(table)}"
            )


def _select_records(
    table: Table, records: Iterator[tuple[str, int, Any]], column: str, split: str, selector: str | None
) -> Records:
    """Stream the records of the preferred split. Other records are buffered only until one of those appears."""
    source, remedy = f"Column {column!r} of {table.name}", _format_split_remedy(table)
    counts, selected, buffered = Counter[str](), set[str](), []
    for value, number, record in records:
        counts[value] += 1
        if not (selector or columns.parse_split(value)):
            raise InputError(f"{source} has {format_values([value])} in {table.unit} {number}, not a split. {remedy}")
        if value == selector if selector else columns.parse_split(value) == columns.PREFERRED_SPLITS[split][0]:
            selected.add(value)
            yield number, record
        elif not selected:
            buffered.append((value, number, record))
    if selector and not selected:
        raise InputError(f"{source} has no value {selector!r}, only {format_values(list(counts))}.")
    if not selected:
        splits = {value: columns.parse_split(value) for value in counts}
        # Rows that the user has already filtered may be evaluated, whatever their split.
        is_filtered = table.is_python_list and len(splits) == 1 and split != "train"
        selected = set(splits if is_filtered else columns.select_split(source, splits, split, remedy))
        yield from ((number, record) for value, number, record in buffered if value in selected)
    if (row_count := sum(counts[value] for value in selected)) < counts.total():
        names = format_values(sorted(selected))
        logger.warning("%s: reading the %d of %d rows in %s.", source, row_count, counts.total(), names)


def _parse_split_value(value: str) -> str | None:
    """A split for "PublicTest" or "test set", but not for a phrase ("blood test") or a source ("2012train")."""
    is_identifier = len(value) < 40 and not value[:1].isdigit() and (" " not in value or is_split_name(value))
    return columns.parse_split(value) if is_identifier else None


def _format_split_remedy(table: Table) -> str:
    remedy = "Keep only the rows to read, and remove the column."
    if table.file and table.file.suffix != ".xlsx":  # a workbook's selector names a sheet
        remedy += f" Or select rows with {table.name}@VALUE, or every row with {table.name}@{columns.SELECT_ALL}."
    return remedy
