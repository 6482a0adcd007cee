"""Sentences as lists of words and tags: from CoNLL, CoNLL-U, plain text, or list columns of a table."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import chain, islice, pairwise
from typing import Any

from hf_gpt1_lstm.data.cells import parse_label
from hf_gpt1_lstm.data.columns import DEFAULT_OPTIONS, ColumnResolver, FieldSpec, ReadOptions
from hf_gpt1_lstm.data.files import InputFile
from hf_gpt1_lstm.data.readers import is_table_name, open_file_table
from hf_gpt1_lstm.data.readers.directories import find_files
from hf_gpt1_lstm.data.readers.json_records import has_json_prefix
from hf_gpt1_lstm.data.readers.rows import Data, Rows, add_file_column, collect_rows, open_object_table
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_argument, format_count

logger = logging.getLogger(__name__)


TOKENS_FIELD = FieldSpec("tokens", "texts", aliases=("words", "token", "word", "form"))
TAGS_ALIASES = "ner_tags", "upos", "pos_tags", "labels", "tag", "label", "ner", "ner_tag"
TAGS_FIELD = FieldSpec("tags", "texts", TAGS_ALIASES)
CONLLU_HEADER = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# In plain CoNLL, a line that starts with # may be a hashtag and its tag.
COMMENT = re.compile(r"# [^\t]*=[^\t]*|# new(doc|par)")
GLOBAL_COLUMNS = re.compile(r"#\s*global\.columns\s*=(.*)")  # the header of CoNLL-U Plus
SPAN_TAG = re.compile(r"O|[BIESLUM][-_].+")
# A file whose only sentence is longer lacks its blank lines. Training cannot use one sentence anyway.
MAX_SINGLE_SENTENCE_LENGTH, MAX_SINGLE_TRAINING_LENGTH = 200, 20
SAMPLE_LINES = 100_000  # from which the layout is inferred

type Line = tuple[int, list[str]]  # a line's number, and its cells


def read_sentences(
    data: Data, options: ReadOptions = DEFAULT_OPTIONS, *, with_tags: bool, known_tags: Sequence[str] = ()
) -> Rows:
    """Rows with `tokens` and, if `with_tags`, as many `tags`.

    Without tags, `known_tags` distinguishes space-separated CoNLL from plain text.
    """
    overrides = {name: value for name, value in (options.columns or {}).items() if with_tags or name != "tags"}
    options = replace(options, columns=overrides)
    if isinstance(data, list) and not with_tags:
        options = replace(options, keep_columns=options.keep_columns and not all(map(_is_sentence, data)))
        data = [row.split() if isinstance(row, str) else row for row in data]
        data = [{"tokens": row} if _is_sentence(row) else row for row in data]
    resolver = ColumnResolver([TOKENS_FIELD, TAGS_FIELD] if with_tags else [TOKENS_FIELD], options)
    with ExitStack() as stack:
        if table := open_object_table(data, options.split):
            rows = collect_rows(table.name, [table], resolver)
        else:
            files = [stack.enter_context(file.buffer_pipe()) for file in find_files(str(data), options)]
            if tables := list(filter(_is_table, files)):
                if len(tables) < len(files):
                    logger.warning("Reading only the tables in %s: %d of %d files.", data, len(tables), len(files))
                rows = collect_rows(str(data), (open_file_table(file, resolver) for file in tables), resolver)
            else:
                rows = _read_conll_files(str(data), files, resolver, known_tags)
    if with_tags:
        _check_tags(rows)
    return rows


def _read_conll_files(name: str, files: list[InputFile], resolver: ColumnResolver, known_tags: Sequence[str]) -> Rows:
    rows = Rows(name, {field_name: [] for field_name in resolver.field_names}, dict(resolver.overrides))
    for file in files:
        for number, values, columns in _read_file_sentences(file, resolver, known_tags):
            rows.append((f"{file.name}, line", number), values)
            if resolver.options.keep_columns:
                rows.input_columns.append(add_file_column(columns, file))
    if not any(sentences := rows.values["tokens"]):
        raise InputError(f"{name} has no sentences. Give a file with at least one.")
    max_length = MAX_SINGLE_TRAINING_LENGTH if resolver.options.split == "train" else MAX_SINGLE_SENTENCE_LENGTH
    if "tags" in rows.values and len(sentences) == 1 and len(sentences[0]) > max_length:
        raise InputError(
            f"{name} has no blank lines, so its {len(sentences[0]):,} words are one sentence. "
            "Put a blank line after each sentence."
        )
    return rows


def _is_sentence(row: Any) -> bool:
    return isinstance(row, str) or (isinstance(row, list) and all(isinstance(word, str) for word in row))


def _is_table(file: InputFile) -> bool:
    """A .tsv file holds one sentence per row only if its cells are lists."""
    if file.suffix != ".tsv":
        return is_table_name(file.name) or has_json_prefix(file)
    return any(re.search(r"""(^|\t)"?\[\s*["']""", line) for line in islice(file.iter_lines(), 5))


def _read_file_sentences(
    file: InputFile, resolver: ColumnResolver, known_tags: Sequence[str]
) -> Iterator[tuple[int, list[Any], dict[str, Any]]]:
    """Each sentence's first line number, its list for each field and, with `keep_columns`, for each column."""
    lines = list(islice(file.iter_lines(), SAMPLE_LINES))
    declaration = next(filter(None, map(GLOBAL_COLUMNS.match, lines[:20])), None)
    is_conllu = any(re.fullmatch(r"1(\t[^\t]+){9}", line.strip()) for line in lines[:1000])
    header: Sequence[str] = declaration[1].split() if declaration else CONLLU_HEADER if is_conllu else ()
    has_ids = header[0].lower() == "id" if header else _has_id_column(lines)
    sample = list(_iter_blocks(lines, has_ids)) or list(islice(_iter_blocks(file.iter_lines(), False), 1))
    widths = Counter(len(cells) for block in sample for _, cells in block)
    if not widths:
        return

    is_named = header or resolver.overrides or "conll" in file.suffix
    if len(resolver.fields) == 1 and not (is_named or _is_conll(lines, sample, known_tags)):
        for number, words in enumerate(map(str.split, file.iter_lines()), 1):  # plain text: one sentence per line
            yield number, [words], {"tokens": words}
        return

    width = widths.most_common(1)[0][0]
    blocks = _iter_blocks(file.iter_lines(), has_ids)
    first_block = next(blocks)
    if not header and sum(map(ColumnResolver([TOKENS_FIELD, TAGS_FIELD]).is_column_name, first_block[0][1])) > 1:
        header = first_block.pop(0)[1]
    if header:
        indices = _match_header(file, resolver, header)
        names = dict(enumerate(header))
    else:
        rows = [cells for block in sample for _, cells in block if len(cells) == width]
        indices = _infer_indices(file, resolver, list(zip(*rows, strict=True)), has_ids, known_tags)
        names = {}
    names[indices[0]] = "tokens"
    for block in filter(None, chain([first_block], blocks)):
        for number, cells in block:
            if len(cells) != width or max(indices) >= width:
                raise InputError(
                    f"{file.name}, line {number} has {format_count(len(cells), 'fields')}, but {len(header) or width} "
                    "are expected. Write one word per line with its tag, and a blank line between sentences."
                )
        values = [[sys.intern(cells[index]) for _, cells in block] for index in indices]
        kept_indices = range(width) if resolver.options.keep_columns else ()
        yield block[0][0], values, {names.get(i, str(i + 1)): [row[i] for _, row in block] for i in kept_indices}


def _has_id_column(lines: list[str]) -> bool:
    """Whether the first column counts each sentence's words from 0 or 1."""
    rows = [line.split() for line in lines[:1000] if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    rows = [cells for cells in rows if not re.fullmatch(r"\d+[-.]\d+", cells[0])]
    if len(rows) < 2 or not all(len(cells) > 1 and re.fullmatch(r"\d{1,9}", cells[0]) for cells in rows):
        return False
    ids = [int(cells[0]) for cells in rows]
    return ids[0] <= 1 and all(current in (ids[0], previous + 1) for previous, current in pairwise(ids))


def _iter_blocks(lines: Iterable[str], has_ids: bool) -> Iterator[list[Line]]:
    """The lines of each sentence, without comments. A sentence ends at a blank line, or where the ids restart."""
    block: list[Line] = []
    for number, line in enumerate(chain(lines, [""]), 1):
        if not line.strip() or line.startswith("-DOCSTART-"):
            if block:
                yield block
            block = []
        elif not (line.startswith("#") if has_ids else COMMENT.fullmatch(line)):
            cells = line.strip(" \t").split("\t") if "\t" in line.strip() else re.split(" +", line.strip(" \t"))
            if has_ids and block and cells[0] == block[0][1][0]:
                yield block
                block = []
            if not has_ids or not re.fullmatch(r"\d+[-.]\d+", cells[0]):  # a range or an empty node
                block.append((number, [cell.strip() or cell for cell in cells]))


def _is_conll(lines: list[str], blocks: list[list[Line]], known_tags: Sequence[str]) -> bool:
    """Most lines have tabs or one of the model's tags, or single words form blocks."""
    rows, tags = [cells for block in blocks for _, cells in block], set(known_tags)
    tabbed_count = sum("\t" in line.strip() for line in lines)
    tagged_count = sum(not tags.isdisjoint(cells) for cells in rows)
    is_word_list = all(len(cells) == 1 for cells in rows) and len(rows) > len(blocks)
    return max(tabbed_count, tagged_count) > 0.8 * len(rows) or is_word_list


def _match_header(file: InputFile, resolver: ColumnResolver, header: Sequence[str]) -> list[int]:
    if header is CONLLU_HEADER:  # its positions are fixed, so a saved position is as reliable as a name
        saved = resolver.saved_columns
        positions = {name: saved[name] for name in resolver.field_names if "".join(saved.get(name, ())).isdecimal()}
        resolver = ColumnResolver(resolver.fields, ReadOptions(positions | resolver.overrides, saved))
    return [indices[0] for indices in resolver.match_header(file.name, header).values()]


def _infer_indices(
    file: InputFile, resolver: ColumnResolver, columns: list[tuple[str, ...]], has_ids: bool, known_tags: Sequence[str]
) -> list[int]:
    """Each field's column. The word is the first that is neither an id nor a tag, and the tag is usually the last."""
    width, tags = len(columns), set(known_tags)
    if width < len(resolver.fields) + has_ids:
        raise InputError(f"{file.name} has no tags. Write each word's tag after it, with a tab or a space between.")
    indices = {}
    for field_name in resolver.field_names:
        saved = [name for name in resolver.saved_columns.get(field_name, ()) if name.isdecimal() and int(name) <= width]
        for name in (resolver.overrides.get(field_name) or saved)[:1]:
            if not name.isdecimal() or not 1 <= int(name) <= width:
                raise InputError(
                    f"{file.name} has no column {name!r}. Give a position from 1 to {width} for {field_name}."
                )
            indices[field_name] = int(name) - 1

    def has_tags(index: int) -> bool:
        counts = Counter(columns[index])
        return sum(n for cell, n in counts.items() if cell in tags or SPAN_TAG.fullmatch(cell)) > 0.9 * counts.total()

    is_inferred = not indices
    candidates = [index for index in range(has_ids, width) if index not in indices.values()] or [0]
    word_index = indices.setdefault("tokens", next((i for i in candidates if not has_tags(i)), candidates[0]))
    if TAGS_FIELD in resolver.fields and "tags" not in indices:
        candidates = [index for index in candidates if index != word_index] or candidates
        tag_indices = list(filter(has_tags, candidates))
        # Files with ids put annotations after the tag, and tags may also precede the word.
        tag_index = tag_indices[0] if tag_indices and (has_ids or tag_indices[0] < word_index) else candidates[-1]
        indices["tags"] = tag_index
        word_count, tag_count = len({*columns[word_index]}), len({*columns[tag_index]})
        is_implausible = tag_count > 1.5 * word_count + 2 or (has_ids and len(candidates) > 1)
        if is_inferred and is_implausible and tag_index not in tag_indices:
            raise InputError(
                f"The word and tag columns of {file.name} are ambiguous: column {word_index + 1} has {word_count:,} "
                f"distinct values and column {tag_index + 1} has {tag_count:,}. Give their positions, as in "
                f"{format_argument('columns', {'tokens': 2, 'tags': 3 if has_ids else 1})}."
            )
    return [indices[name] for name in resolver.field_names]


def _check_tags(rows: Rows) -> None:
    parse_tag = cache(parse_label)
    for index, (words, tags) in enumerate(zip(rows.values["tokens"], rows.values["tags"], strict=True)):
        tags[:] = map(parse_tag, tags)
        if len(words) != len(tags) or not all(tags):
            raise InputError(
                f"The sentence at {rows.format_location(index)} has {format_count(len(words), 'words')} and "
                f"{format_count(sum(map(bool, tags)), 'tags')}. Give each word one tag."
            )
