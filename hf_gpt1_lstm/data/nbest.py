"""N-best lists from a table, or from a directory in ESPnet's or Kaldi's layout.

Each layout spreads an utterance over several rows or files, in any order. They are joined in a temporary database on
disk, so that memory is bounded and every row is validated before a model reads the first.
"""

import logging
import os
import pickle
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from hf_gpt1_lstm.data.cells import GROUPED_NUMBER, UNGROUPED_NUMBER, parse_number, parse_text, restore_numbers
from hf_gpt1_lstm.data.columns import PREDICTION_SPLIT, ColumnError, ColumnResolver, FieldSpec, ReadOptions
from hf_gpt1_lstm.data.files import path_exists
from hf_gpt1_lstm.data.readers import is_table_name, open_file_table
from hf_gpt1_lstm.data.readers.directories import find_files, parse_selector, walk_directories
from hf_gpt1_lstm.data.readers.records import SAMPLE_ROWS, Table, select_fields
from hf_gpt1_lstm.data.readers.rows import Data, open_object_table
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_argument, format_count, format_values

logger = logging.getLogger(__name__)

ID_FIELD = FieldSpec("id", "cells", aliases=("utterance_id", "utt_id", "utt", "key"))
HYPOTHESIS_FIELDS = ID_FIELD, FieldSpec("text", aliases=("hypothesis", "hyp")), FieldSpec("score")
REFERENCE_FIELD = FieldSpec("reference", aliases=("ref",))

ESPNET_DIRECTORY = re.compile(r"(\d+)best_recog", re.ASCII)
TENSOR = re.compile(r"tensor\(([^,]*)(,.*)?\)")  # ESPnet writes `str(score)`, as in tensor(-5.7, device='cuda:0')
# The outputs of `nbest-to-linear`, as they are usually named and as Kaldi's rescoring scripts name them.
KALDI_FILES = ("words_text", "text"), ("ac_cost", "acwt"), ("lm_cost", "lmwt.withlm")
KALDI_KEY = re.compile(r"(.+)-(\d{1,9})", re.ASCII)
# Kaldi's inverse acoustic scales, the most common first.
INVERSE_ACOUSTIC_SCALES = np.array([10, 1, 12, 11, *range(13, 31), *range(9, 1, -1)])

SCHEMA = """
CREATE TABLE hypotheses (id, rank, text, location, columns, PRIMARY KEY (id, rank));
CREATE TABLE scores (id, rank, score, location, PRIMARY KEY (id, rank));
CREATE TABLE acoustic_costs (id, rank, cost, location, PRIMARY KEY (id, rank));
CREATE TABLE graph_costs (id, rank, cost, location, PRIMARY KEY (id, rank));
CREATE TABLE transcripts (id PRIMARY KEY, text, location);
CREATE TABLE utterances (id PRIMARY KEY);
"""


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float  # of the first pass; higher is better
    columns: dict[str, Any]  # `id`, and a table's columns that belong to no field


@dataclass(frozen=True)
class Utterance:
    id: str
    hypotheses: list[Hypothesis]  # by descending score
    reference: str | None


class NBestLists:
    """The utterances in the order of their first rows. It can be iterated any number of times."""

    def __init__(self, name: str, database: sqlite3.Connection) -> None:
        self.name, self._database = name, database
        database.executescript(SCHEMA)

    def __iter__(self) -> Iterator[Utterance]:
        rows = self._database.execute(
            "SELECT id, transcripts.text, hypotheses.text, score, columns FROM utterances "
            "CROSS JOIN hypotheses USING (id) JOIN scores USING (id, rank) LEFT JOIN transcripts USING (id) "
            "ORDER BY utterances.rowid, score DESC, rank"
        )
        for (utterance_id, reference), group in groupby(rows, itemgetter(0, 1)):
            hypotheses = [Hypothesis(text, score, pickle.loads(columns)) for _, _, text, score, columns in group]
            yield Utterance(utterance_id, hypotheses, reference)

    def __len__(self) -> int:
        return self._select_row("SELECT count(*) FROM utterances")[0]

    @property
    def has_references(self) -> bool:
        return self._select_row("SELECT 1 FROM transcripts") is not None

    def read(self, data: Data, options: ReadOptions) -> None:
        data, references = _split_references(data)
        directories = _find_directories(data)
        if directories and options.columns:
            raise InputError(f"{data} is not a table, so {format_argument('columns')} does not apply.")
        for directory in directories:
            self._read_directory(directory, options)
        for table in () if directories else _open_tables(data, options):
            self._read_table(table, options)
        if not len(self):
            raise InputError(f"{self.name} has no hypotheses. Give at least one, with an id, a text and a score.")
        if references is not None:
            self._read_references(references, options)
        self._convert_costs()
        self._require_match("hypotheses", "scores", "has no score")
        self._require_match("scores", "hypotheses", "has a score but no text")
        if references is not None or self.has_references:
            self._require_match("hypotheses", "transcripts", "has no reference", key="id")
        if count := self._select_row("SELECT count(*) FROM transcripts WHERE id NOT IN utterances")[0]:
            logger.warning("Skipping %s without hypotheses in %s.", format_count(count, "references"), references)

    def _read_table(self, table: Table, options: ReadOptions) -> None:
        field_columns, rows = _select_table_fields(table, replace(options, keep_columns=True))
        used_names = set(chain(*field_columns.values()))
        first_rank = self._select_row("SELECT count(*) FROM hypotheses")[0]
        grouped_location, has_ungrouped_score = None, False
        for rank, (number, (id_cells, text, score, *reference), record) in enumerate(rows, first_rank):
            location = f"{table.name}, {table.unit} {number}"
            utterance_id = _parse_id(id_cells, location)
            columns = {"id": restore_numbers(id_cells[0]) if len(id_cells) == 1 else utterance_id}
            columns |= {name: value for name, value in record.items() if name not in {*used_names, "id"}}
            self._add_hypothesis(utterance_id, rank, text, location, columns)
            self._insert("scores", utterance_id, rank, _parse_score(score, utterance_id, location), location)
            if reference and reference[0].strip():  # one row of an utterance may have it for all
                self._add_reference(utterance_id, reference[0], location)
            grouped_location = grouped_location or (GROUPED_NUMBER.fullmatch(score) and location)
            has_ungrouped_score |= bool(UNGROUPED_NUMBER.fullmatch(score))
        if grouped_location and has_ungrouped_score:
            raise InputError(
                f"{grouped_location}: the score's comma may mark decimals or thousands. "
                "Write the scores with a decimal point and no commas."
            )

    def _read_directory(self, directory: Path, options: ReadOptions) -> None:
        espnet_match = ESPNET_DIRECTORY.fullmatch(directory.name)
        names = (("text",), ("score",)) if espnet_match else KALDI_FILES
        tables = ("hypotheses", "scores") if espnet_match else ("hypotheses", "acoustic_costs", "graph_costs")
        for table, file_names in zip(tables, names, strict=True):
            if (path := _find_file(directory, file_names)) is None:
                raise InputError(f"{directory} has no file {' or '.join(map(repr, file_names))}. Add it.")
            for key, value, location in _iter_keyed_lines(str(path), options):
                utterance_id, rank = (key, int(espnet_match[1])) if espnet_match else _parse_kaldi_key(key, location)
                if table == "hypotheses":
                    self._add_hypothesis(utterance_id, rank, value, location, {"id": utterance_id})
                else:
                    self._insert(table, utterance_id, rank, _parse_score(value, utterance_id, location), location)

    def _read_references(self, name: str, options: ReadOptions) -> None:
        if not is_table_name(parse_selector(name)[0]):
            for entry in _iter_keyed_lines(name, options):
                self._add_reference(*entry)
            return
        fields = [ID_FIELD, replace(REFERENCE_FIELD, aliases=(*REFERENCE_FIELD.aliases, "text"))]
        options = replace(options, columns=None)
        for table in _open_tables(name, options):
            for number, (id_cells, text), _ in select_fields(table, ColumnResolver(fields, options))[1]:
                location = f"{table.name}, {table.unit} {number}"
                if text.strip():
                    self._add_reference(_parse_id(id_cells, location), text, location)

    def _add_hypothesis(self, utterance_id: str, rank: int, text: str, location: str, columns: dict[str, Any]) -> None:
        self._database.execute("INSERT OR IGNORE INTO utterances VALUES (?)", (utterance_id,))
        self._insert("hypotheses", utterance_id, rank, text, location, pickle.dumps(columns))

    def _add_reference(self, utterance_id: str, text: str, location: str) -> None:
        text = " ".join(text.split())
        previous = self._select_row("SELECT text, location FROM transcripts WHERE id = ?", utterance_id)
        if previous is None:
            self._insert("transcripts", utterance_id, text, location)
        elif previous[0] != text:
            raise InputError(
                f"{location}: the reference of utterance {utterance_id!r} differs from that in {previous[1]}. "
                "Give each utterance its own id and one reference."
            )

    def _insert(self, table: str, *values: Any) -> None:
        try:
            self._database.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values)
        except sqlite3.IntegrityError:
            (previous,) = self._select_row(f"SELECT location FROM {table} WHERE id = ? AND rank = ?", *values[:2])
            raise InputError(
                f"{values[3]}: hypothesis {values[1]} of utterance {values[0]!r} is also in {previous}. "
                "Remove one, or name the directory of a single decoding run."
            ) from None

    def _convert_costs(self) -> None:
        """Kaldi's files lack the acoustic scale. The lists are sorted under it, so take the scale that fits best."""
        if not self._select_row("SELECT 1 FROM acoustic_costs"):
            return
        self._reject_word_ids()
        self._require_match("hypotheses", "acoustic_costs", "has no acoustic cost")
        self._require_match("hypotheses", "graph_costs", "has no LM cost")
        costs = (
            "SELECT id, rank, acoustic_costs.cost AS acoustic, graph_costs.cost AS graph, graph_costs.location "
            "FROM acoustic_costs JOIN graph_costs USING (id, rank)"
        )
        differences = self._database.execute(
            f"WITH costs AS ({costs}) SELECT next.acoustic - costs.acoustic, next.graph - costs.graph "
            "FROM costs JOIN costs AS next ON next.id = costs.id AND next.rank = costs.rank + 1"
        )
        inversion_counts = sum(acoustic / INVERSE_ACOUSTIC_SCALES + graph < 0 for acoustic, graph in differences)
        inverse_scale = float(INVERSE_ACOUSTIC_SCALES[np.argmin(inversion_counts)])
        query = f"INSERT OR IGNORE INTO scores SELECT id, rank, -(acoustic / ? + graph), location FROM ({costs})"
        self._database.execute(query, (inverse_scale,))

    def _reject_word_ids(self) -> None:
        """`nbest-to-linear` writes integers, which a language model would score as numbers."""
        has_words = self._select_row("SELECT 1 FROM hypotheses WHERE text GLOB ?", "*[^0-9 \t]*")
        if not has_words and (row := self._select_row("SELECT location FROM hypotheses WHERE text != ''")):
            raise InputError(
                f"{row[0]}: every hypothesis is a list of integers, such as Kaldi's word ids. Convert them with "
                "`utils/int2sym.pl -f 2- words.txt` or, if the words are numbers, pass a table."
            )

    def _require_match(self, table: str, other_table: str, problem: str, key: str = "id, rank") -> None:
        join = f"{table} LEFT JOIN {other_table} USING ({key}) WHERE {other_table}.location IS NULL"
        if row := self._select_row(f"SELECT {table}.location, {table}.id FROM {join} ORDER BY {table}.rowid"):
            subject = "utterance" if key == "id" else "this hypothesis of utterance"
            raise InputError(f"{row[0]}: {subject} {row[1]!r} {problem}. Add it, or remove the row.")

    def _select_row(self, query: str, *values: Any) -> Any:
        return self._database.execute(f"{query} LIMIT 1", values).fetchone()


@contextmanager
def open_nbest_lists(source: DataSource, for_tuning: bool = False) -> Iterator[NBestLists]:
    """Read and validate a table, or a path in the form `NBEST[,REFERENCES]`."""
    with closing(sqlite3.connect("")) as database:  # an unnamed file, which is deleted on closing
        lists = NBestLists(source.name, database)
        lists.read(source.data, source.get_options("validation" if for_tuning else PREDICTION_SPLIT))
        if for_tuning and not lists.has_references:
            raise InputError(
                f"{lists.name} has no references, which {format_argument('tuning_data')} needs. "
                "Add a 'reference' column, or name their file as in DIRECTORY,REFERENCES."
            )
        yield lists


def _split_references(data: Data) -> tuple[Data, str | None]:
    """A path may contain commas, so split where the first part exists."""
    if not isinstance(data, str | os.PathLike) or path_exists(name := os.fspath(data)):
        return data, None
    for match in re.finditer(r",\s*", name[:4096]):
        if path_exists(parse_selector(head := name[: match.start()])[0]) or head == "-":
            return head, name[match.end() :]
    return data, None


def _find_directories(data: Data) -> list[Path]:
    """ESPnet's or Kaldi's directories at any depth, since each parallel job writes its own."""
    if not isinstance(data, str | os.PathLike) or not path_exists(data) or not Path(data).expanduser().is_dir():
        return []
    directories = [directory for directory, _ in walk_directories(Path(data).expanduser())]
    matches = [directory for directory in directories if ESPNET_DIRECTORY.fullmatch(directory.name)]
    matches = matches or [path for path in directories if _find_file(path, (*KALDI_FILES[1], *KALDI_FILES[2]))]
    if not matches and (path := _find_file(Path(data).expanduser(), KALDI_FILES[0])):
        raise InputError(
            f"{data} has {path.name!r}, but neither ESPnet's directories (1best_recog, 2best_recog, ...) "
            "nor Kaldi's costs (ac_cost and lm_cost). Name the directory that has them."
        )
    # In numeric order, so that 1best_recog, which has every utterance, precedes 10best_recog.
    return sorted(matches, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)))


def _find_file(directory: Path, names: tuple[str, ...]) -> Path | None:
    paths = (directory / f"{name}{suffix}" for name in names for suffix in ("", ".gz"))
    return next(filter(Path.is_file, paths), None)


def _iter_keyed_lines(name: str, options: ReadOptions) -> Iterator[tuple[str, str, str]]:
    """The key, the rest and the location of each line of a Kaldi text archive."""
    for file in find_files(name, options):
        for number, line in enumerate(file.iter_lines(), 1):
            if cells := line.strip().split(maxsplit=1):
                yield cells[0], "".join(cells[1:]), f"{file.name}, line {number}"


def _open_tables(data: Data, options: ReadOptions) -> Iterator[Table]:
    if table := open_object_table(data, options.split):
        yield table
        return
    resolver = ColumnResolver([*HYPOTHESIS_FIELDS, REFERENCE_FIELD], options)
    for file in find_files(os.fspath(data), options, prefer_tables=True):  # type: ignore[arg-type]
        with file.buffer_pipe() as buffered_file:
            yield open_file_table(buffered_file, resolver)


def _select_table_fields(table: Table, options: ReadOptions) -> tuple[dict[str, list[str]], Iterator[Any]]:
    """`select_fields`, with the reference if the table has that column."""
    head = list(islice(table.records, SAMPLE_ROWS))  # all that a failed match consumes

    def select(*fields: FieldSpec) -> Any:
        return select_fields(replace(table, records=chain(head, table.records)), ColumnResolver(fields, options))

    if "reference" in (options.columns or ()):
        return select(*HYPOTHESIS_FIELDS, REFERENCE_FIELD)
    if head and not table.is_grid and isinstance(row := head[0][1], list | tuple) and len(row) <= 3:
        return select(*HYPOTHESIS_FIELDS)
    try:
        return select(*HYPOTHESIS_FIELDS, REFERENCE_FIELD)
    except ColumnError:
        return select(*HYPOTHESIS_FIELDS)


def _parse_id(cells: list[Any], location: str) -> str:
    try:
        parts = [parse_text(cell).strip() for cell in cells]
    except ValueError as error:
        raise InputError(f"{location}: the id {error}.") from None
    if not all(parts):
        raise InputError(f"{location}: the id is blank. Give each row the id of its utterance.")
    return "-".join(parts)


def _parse_kaldi_key(key: str, location: str) -> tuple[str, int]:
    if not (match := KALDI_KEY.fullmatch(key)):
        raise InputError(f"{location}: the key {key!r} has no rank. Kaldi writes UTTERANCE-1, UTTERANCE-2 and so on.")
    return match[1], int(match[2])


def _parse_score(text: str, utterance_id: str, location: str) -> float:
    match = TENSOR.fullmatch(text := text.strip())
    if (score := parse_number(match[1] if match else text)) is None:
        problem = f"has the score {format_values([text])}, which is not a finite number" if text else "has no score"
        raise InputError(f"{location}: this hypothesis of utterance {utterance_id!r} {problem}. Correct the row.")
    return score
