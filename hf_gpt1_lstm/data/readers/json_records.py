"""JSON and JSON Lines: records, a wrapped list of records, or an object of columns."""

import json
import re
from typing import Any

from hf_gpt1_lstm.data.cells import MAX_NESTING_DEPTH, NumberText, is_nested_too_deeply
from hf_gpt1_lstm.data.columns import ColumnResolver, parse_split, select_part
from hf_gpt1_lstm.data.files import InputFile
from hf_gpt1_lstm.data.readers.records import Records, Table
from hf_gpt1_lstm.errors import InputError

JSON_DECODER = json.JSONDecoder(
    parse_int=NumberText, parse_float=NumberText, parse_constant=lambda _: None, strict=False
)


def has_json_prefix(file: InputFile) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', file.read_prefix(1000)))


def is_json_lines(file: InputFile) -> bool:
    """Decide by the content, since both one document and JSON Lines occur with either suffix."""
    first_line, _, rest = file.read_prefix().lstrip().partition("\n")
    is_row = first_line.rstrip().endswith(("}", "]", '"')) and bool(rest.strip()) and rest.lstrip()[0] not in ",]}"
    is_record = file.suffix in (".jsonl", ".ndjson") and bool(re.match(r"\{[ \t]*\S", first_line))
    return not first_line or is_row or is_record


def read_json(file: InputFile, resolver: ColumnResolver) -> Table:
    has_splits = False
    items: Records
    if is_lines := is_json_lines(file):
        lines = enumerate(file.iter_lines(), 1)
        items = ((number, _parse_json(file, line, number)) for number, line in lines if line.strip())
    else:
        document = _parse_json(file, file.read_text(), 1)
        if isinstance(document, dict) and not any(map(resolver.is_column_name, document)):
            keys = [key for key, value in document.items() if isinstance(value, list | dict)]
            if has_splits := any(map(parse_split, keys)):
                remedy = f"Select one as {file.name}@KEY."
                document = document[select_part(file.name, keys, resolver.options.split, file.selector, remedy)]
        if isinstance(document, dict):
            document = _extract_records(document, resolver)
        items = enumerate(document if isinstance(document, list) else [document], 1)
    records = (item for item in items if item[1] not in (None, {}))
    return Table(file.name, "line" if is_lines else "item", records, file, is_split_selected=has_splits)


def _extract_records(document: dict[str, Any], resolver: ColumnResolver) -> list[Any]:
    """An object may wrap the rows, hold the columns, or be the one row itself."""
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list) and value]
    record_lists = [value for value in lists if isinstance(value[0], dict)]
    if len(record_lists) == 1 and not any(map(resolver.is_column_name, document)):  # {"data": [rows]}
        return record_lists[0]
    if values and all(isinstance(value, dict) and "".join(value).isdecimal() for value in values):  # pandas' default
        return [{name: column.get(index) for name, column in document.items()} for index in values[0]]
    # Where each field is a list, as in tagging, flat lists are one row and not columns.
    is_nested = any(isinstance(value[0], list) for value in lists)
    may_be_columns = not record_lists and (is_nested or set(resolver.value_types) != {"texts"})
    if may_be_columns and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]


def _parse_json(file: InputFile, text: str, line: int) -> Any:
    if is_nested_too_deeply(text):
        raise InputError(f"{file.name}, line {line}: the JSON is nested too deeply (over {MAX_NESTING_DEPTH} levels).")
    try:
        return JSON_DECODER.decode(text)
    except json.JSONDecodeError as error:
        location = f"{file.name}, line {line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{location} is not valid JSON: {error.msg}. Correct or remove it.") from error
