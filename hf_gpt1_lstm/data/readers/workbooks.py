"""The rows of an Excel workbook, as text."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, repeat
from typing import IO, Any

from hf_gpt1_lstm.data.cells import UnevaluatedFormula
from hf_gpt1_lstm.data.columns import ColumnError, ColumnResolver, is_split_name, parse_split, select_part
from hf_gpt1_lstm.data.files import InputFile, check_compression_ratio
from hf_gpt1_lstm.data.readers.records import Records, Table
from hf_gpt1_lstm.errors import InputError

ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")  # one UTF-16 code unit
FORMULA_TAG = re.compile(rb"<(\w+:)?f[ >]")
SAMPLE_ROWS = 50


def read_workbook(file: InputFile, resolver: ColumnResolver) -> Table:
    """Read the sheet that `file.selector` names, or else the visible one that matches the fields and the split."""

    def iter_rows() -> Records:
        with file.open_binary() as stream:
            try:
                archive = zipfile.ZipFile(stream)
                uncompressed_size = sum(part.file_size for part in archive.infolist())
                check_compression_ratio(file, uncompressed_size, stream.seek(0, os.SEEK_END))
                book = _load_workbook(stream, data_only=True)
                if (title := _select_sheet(book, file, resolver)) is None:
                    return
                sheet_parts = (name for name in archive.namelist() if "worksheets/" in name)
                has_formulas = any(FORMULA_TAG.search(archive.read(name)) for name in sheet_parts)
                formulas = _load_workbook(stream, data_only=False)[title] if has_formulas else None
                width = 0
                for number, row in enumerate(_read_cells(book[title], formulas), 1):
                    width = max(width, len(row))
                    if row:
                        yield number, row + [""] * (width - len(row))
            except InputError:
                raise
            except Exception as error:  # zip, XML and openpyxl errors share no base class
                raise InputError(f"{file.name} is not an Excel workbook ({error}). Save it again as .xlsx.") from error

    # The selector names a sheet, so it does not apply to a split column.
    return Table(file.name, "row", iter_rows(), replace(file, selector=None), is_grid=True)


def _load_workbook(stream: IO[bytes], *, data_only: bool) -> Any:
    from openpyxl.cell.text import Text
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.xml.functions import fromstring

    reader: Any = ExcelReader(stream, read_only=True, data_only=data_only)
    reader.read()
    # openpyxl drops the escape of an underscore from shared strings, after which the rest would be decoded twice.
    for name in reader.valid_files:
        if name.endswith("sharedStrings.xml") and b"x005F_" in (xml := reader.archive.read(name)):
            reader.shared_strings[:] = [Text.from_tree(node).content for node in fromstring(xml)]
    for sheet in reader.wb.worksheets:
        sheet.reset_dimensions()  # some programs write a size that is too small
    return reader.wb


def _select_sheet(book: Any, file: InputFile, resolver: ColumnResolver) -> str | None:
    """Select among the visible, non-empty sheets that are named for a split or whose header matches best."""

    def score_row(row: list[str]) -> int:
        """3 if it names every field, 2 if some, 1 if it has any content."""
        with suppress(ColumnError):
            resolver.match_header("A sheet", row, use_saved_positions=False)
            return 3
        return 2 if any(map(resolver.is_column_name, row)) else int(any(row))

    scores = {
        sheet.title: max(map(score_row, islice(_read_cells(sheet), SAMPLE_ROWS)), default=0)
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
    }
    best_score = max(scores.values(), default=0)
    titles = [title for title, score in scores.items() if score and (score == best_score or parse_split(title))]
    if not file.selector and len(titles) < 2 and not any(map(is_split_name, titles)):
        return next(iter(titles), None)  # a single sheet named "Training feedback" is no split
    titles, remedy = book.sheetnames if file.selector else titles, f"Select one as {file.name}@SHEET."
    return select_part(file.name, titles, resolver.options.split, file.selector, remedy)


def _read_cells(sheet: Any, formulas: Any = None) -> Iterator[list[str]]:
    """`formulas` is the same sheet, loaded with formulas instead of their saved values."""
    for row, formula_row in zip(sheet.iter_rows(), formulas.iter_rows() if formulas else repeat(()), strict=False):
        cells = ["" if cell.value is None else _decode_escapes(str(cell.value)).strip() for cell in row]
        for index, formula in enumerate(formula_row):
            # A saved empty string has the type "str".
            if formula.data_type == "f" and row[index].value is None and row[index].data_type == "n":
                cells[index] = UnevaluatedFormula(getattr(formula.value, "text", formula.value))
        while cells and not cells[-1]:  # formatting makes empty cells, up to the sheet's edge
            cells.pop()
        yield cells


def _decode_escapes(text: str) -> str:
    if "_x" not in text:
        return text
    code_units = ESCAPE.sub(lambda match: chr(int(match[1], 16)), text).encode("utf-16", "surrogatepass")
    return code_units.decode("utf-16", "surrogatepass").replace("\r\n", "\n")
