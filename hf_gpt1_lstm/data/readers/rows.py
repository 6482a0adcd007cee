"""A task's rows, from a file, a directory, a Hub dataset or a Python collection."""

import logging
import os
import re
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_gpt1_lstm.data.cells import parse_label
from hf_gpt1_lstm.data.columns import DEFAULT_OPTIONS, ColumnError, ColumnResolver, FieldSpec, ReadOptions, parse_split
from hf_gpt1_lstm.data.files import InputFile
from hf_gpt1_lstm.data.readers import is_table_name, open_file_table
from hf_gpt1_lstm.data.readers.arrow import load_if_on_hub, parse_hub_name, read_dataset
from hf_gpt1_lstm.data.readers.delimited import is_fasttext, read_fasttext
from hf_gpt1_lstm.data.readers.directories import check_skipped_classes, find_class_names, find_files
from hf_gpt1_lstm.data.readers.json_records import has_json_prefix
from hf_gpt1_lstm.data.readers.records import Table, select_fields
from hf_gpt1_lstm.errors import InputError

if TYPE_CHECKING:
    import datasets

logger = logging.getLogger(__name__)

type Data = str | os.PathLike | "datasets.Dataset" | list


@dataclass
class Rows:
    name: str
    values: dict[str, list]  # field -> one value for each row
    columns: dict[str, list[str]] = field(default_factory=dict)  # field -> its column names
    label_names: list[str] | None = None  # from a ClassLabel
    locations: list[tuple[str, int]] = field(default_factory=list, repr=False)  # ("train.csv, line", 12)
    input_columns: list[dict[str, Any]] = field(default_factory=list, repr=False)  # with `keep_columns`

    def __len__(self) -> int:
        return len(next(iter(self.values.values()), ()))

    def append(self, location: tuple[str, int], values: Iterable[Any]) -> None:
        self.locations.append(location)
        for column, value in zip(self.values.values(), values, strict=True):
            column.append(value)

    def format_location(self, index: int) -> str:
        return " ".join(map(str, self._get_location(index)))

    def select(self, indices: Iterable[int]) -> Rows:
        indices = list(indices)
        values = {name: [column[index] for index in indices] for name, column in self.values.items()}
        columns = [self.input_columns[index] for index in indices] if self.input_columns else []
        return replace(self, values=values, locations=list(map(self._get_location, indices)), input_columns=columns)

    def warn_affected(self, mask: Iterable[Any], description: str) -> int:
        """Log a warning for the rows where `mask` is true, and return their count."""
        if indices := [index for index, is_affected in enumerate(mask) if is_affected]:
            location = self.format_location(indices[0])
            logger.warning("%d of %d rows %s. The first is %s.", len(indices), len(self), description, location)
        return len(indices)

    def merge_results(self, results: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """Each row's input columns, then its result."""
        return list(map(merge_result, self.input_columns or [{}] * len(self), results, strict=True))

    def _get_location(self, index: int) -> tuple[str, int]:
        return self.locations[index] if self.locations else (f"{self.name}, row", index + 1)


def report_truncation(rows: Rows, is_truncated: Iterable[bool], max_length: int) -> int:
    """Log a warning for the truncated rows, and return their count."""
    return rows.warn_affected(is_truncated, f"were truncated to {max_length} tokens")


def merge_result(
    input_columns: Mapping[str, Any], result: Mapping[str, Any], echoed: Container[str] = ("file", "image", "tokens")
) -> dict[str, Any]:
    """An input column that has a result's name gets the prefix `input_`, unless the result is `echoed` from it.

    Other values are not compared, since a column that is renamed in only some rows would be blank in the others.
    """
    merged = {}
    for name, value in input_columns.items():
        is_conflict = name in result and not (name in echoed and result[name] == value)
        while is_conflict and (name in result or name in input_columns or name in merged):
            name = f"input_{name}"
        merged[name] = value
    return merged | dict(result)


def add_file_column(columns: dict[str, Any], file: InputFile | None) -> dict[str, Any]:
    """Rows from a directory start with `file`, the relative path."""
    if file is None or file.relative_path is None:
        return columns
    file_column = {"file": file.relative_path.as_posix()}
    return file_column | merge_result(columns, file_column)


def read_rows(data: Data, fields: Sequence[FieldSpec], options: ReadOptions = DEFAULT_OPTIONS) -> Rows:
    """Read each row's value for each of `fields`."""
    return read_resolved_rows(data, ColumnResolver(fields, options))


def read_resolved_rows(data: Data, resolver: ColumnResolver) -> Rows:
    if table := open_object_table(data, resolver.options.split):
        return collect_rows(table.name, [table], resolver)
    files = find_files(name := os.fspath(data), resolver.options, prefer_tables=True)  # type: ignore[arg-type]
    return collect_rows(files[0].name if name == "-" else name, _open_files(files, resolver), resolver)


def collect_rows(name: str, tables: Iterable[Table], resolver: ColumnResolver) -> Rows:
    rows = Rows(name, {field_name: [] for field_name in resolver.field_names})
    for table in tables:
        field_columns, field_rows = select_fields(table, resolver)
        rows.columns = rows.columns or field_columns
        prefix = f"{table.name}, {table.unit}"
        for number, values, columns in field_rows:
            rows.append((prefix, number), values)
            if resolver.options.keep_columns:
                rows.input_columns.append(add_file_column(columns, table.file))
        for value_type, column_names in zip(resolver.value_types, field_columns.values(), strict=False):
            if value_type != "text" and (class_names := table.get_class_names(column_names[0])):
                rows.label_names = [parse_label(class_name) or class_name for class_name in class_names]
    if not rows:
        raise InputError(f"{rows.name} has no rows. Give data with at least one.")
    # Test sets hide all their labels as -1.
    if "label" in resolver.value_types and not rows.label_names and set(rows.values["label"]) <= {"-1", None}:
        rows.values["label"] = [None] * len(rows)
    return rows


def open_object_table(data: Any, split: str) -> Table | None:
    """Open a Hub dataset, a `Dataset` or a Python collection. Return None if `data` names local files."""
    if isinstance(data, str | os.PathLike):
        if (dataset := load_if_on_hub(data)) is data:
            return None
        has_split = (hub_name := parse_hub_name(data)) and hub_name["split"]
        return replace(read_dataset(str(data), dataset, split), is_split_selected=bool(has_split))
    # A caller that holds a `Dataset` has imported the library already.
    if (library := sys.modules.get("datasets")) and isinstance(
        data, library.Dataset | library.IterableDataset | library.DatasetDict | library.IterableDatasetDict
    ):
        return read_dataset("the dataset", data, split)
    if hasattr(data, "notna"):  # pandas, which has several markers for a missing value
        data = data.astype(object).where(data.notna(), None)
        data = data.to_dict("records") if data.ndim == 2 else data.tolist()
    # Iterating another library's table would yield its columns.
    if isinstance(data, Mapping | bytes) or hasattr(data, "columns") or not isinstance(data, Iterable):
        raise InputError(f"The data is of type {type(data).__name__}. Give a path, a Dataset or a list of rows.")
    return Table("the list", "item", enumerate(data, 1), is_python_list=True)


def _open_files(files: list[InputFile], resolver: ColumnResolver) -> Iterator[Table]:
    class_names = find_class_names(files)
    # A directory's text files are documents, except its only file for a split, such as test.txt.
    is_split_file = len(files) == 1 and parse_split(name := Path(files[0].name).name) and " " not in name
    are_documents = all(file.relative_path for file in files) and not (resolver.fields[0].is_line or is_split_file)
    if "label" in resolver.value_types:
        are_documents &= bool(class_names)
        check_skipped_classes(class_names if are_documents else ())
    for file in files:
        with file.buffer_pipe() as buffered_file:
            text_table = _open_plain_text(buffered_file, resolver, are_documents, class_names.get(file))
            yield text_table or open_file_table(buffered_file, resolver)


def _open_plain_text(
    file: InputFile, resolver: ColumnResolver, is_document: bool, class_name: str | None
) -> Table | None:
    """Open `file` as fastText lines, one document or one text a line. Return None if it is a table."""
    value_types = resolver.value_types
    if is_table_name(file.name) or resolver.overrides or value_types not in (["text"], ["image"], ["text", "label"]):
        return None
    head = [line.strip() for line in file.read_head(20)]
    if is_fasttext(head):
        return read_fasttext(file, resolver)
    if "label" in value_types and not is_document:
        return None
    # A table may have any suffix, or none on standard input.
    has_tabs = len(head) > is_document and all("\t" in line for line in head)
    cells = re.split(r"[,;](?! )", head[0]) if head else []
    if has_tabs or (len(cells) > 1 and any(map(resolver.is_column_name, cells))) or has_json_prefix(file):
        with suppress(ColumnError):
            select_fields(open_file_table(file, resolver), resolver)
            return None
    if is_document and value_types[0] == "text":
        cells = [file.read_text().strip(), class_name or ""]
        return Table(file.name, "line", enumerate([cells[: len(value_types)]], 1), file)
    return Table(file.name, "line", enumerate(map(str.strip, file.iter_lines()), 1), file)
