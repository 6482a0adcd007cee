import gzip
import io
import json
import sys
import tracemalloc

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_gpt1_lstm.data import files
from hf_gpt1_lstm.data.columns import FieldSpec, ReadOptions
from hf_gpt1_lstm.data.sources import DataSource, read_lines, read_pairs, read_parallel
from hf_gpt1_lstm.errors import InputError

FIELDS = FieldSpec("source"), FieldSpec("target")
GERMAN, ENGLISH = ['"Ja",\tsagte er.', "", "Größe\u2028egal"], ['"Yes", he said.', "", "any size"]
NESTED = [{"id": "1", "translation": {"de": "Hund", "en": "dog"}}]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('a "\t\x0b\x0c\x1c\x85\u2028中')), st.sampled_from(["\n", "\r\n", "\r"]))
def test_lines_split_only_at_line_terminators(tmp_path_factory, lines, terminator):
    path = tmp_path_factory.getbasetemp() / "lines.de"
    path.write_bytes("".join(line + terminator for line in lines).encode("utf-8-sig"))
    assert list(read_lines(path)) == lines


def test_directory_is_sorted_and_recursive_without_hidden_files(tmp_path):
    for name in ("b/c.txt", "a.md", ".git/x", "b/.y"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "d.txt.gz").write_bytes(gzip.compress(b"d\n\n"))
    assert list(read_lines(tmp_path)) == ["a.md", "b/c.txt", "d", ""]


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n2,c\n', None),
        ("a.tsv", 'Sentence\tid\n"a\nb"\t1\nc\t2\n', None),
        ("a.csv", 'body\n"a\nb"\nc\n', None),
        ("a.csv", 'text,body\nx,"a\nb"\ny,c\n', "body"),
        ("a.txt", '1\t"a\nb"\n2\tc\n', 2),
        ("a.jsonl", '{"body": "a\\nb"}\n{"body": "c"}\n', None),
        ("a.json", '["a\\nb", "c"]', None),
    ],
)
def test_table_yields_one_item_per_row(tmp_path, name, content, column):
    (tmp_path / name).write_text(content)
    assert list(read_lines(tmp_path / name, ReadOptions(columns=column and {"text": column}))) == ["a\nb", "c"]


def test_python_data_and_standard_input_keep_blank_lines(monkeypatch):
    texts = [" a ", "", "b"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b" a \n\nb")))
    for data in (texts, iter(texts), datasets.Dataset.from_dict({"text": texts, "id": [1, 2, 3]}), "-"):
        assert list(read_lines(data)) == texts
    assert not sys.stdin.closed


def test_missing_file_raises_at_the_call(tmp_path):
    with pytest.raises(InputError, match="There is no file"):
        read_lines(tmp_path / "a.txt")


def test_truncated_gzip_file_is_rejected(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"line\n" * 100)[:-10])
    with pytest.raises(InputError, match=r"Cannot read .*a\.txt\.gz"):
        list(read_lines(tmp_path / "a.txt.gz"))


def test_overlong_line_is_rejected_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_LENGTH", 1000)
    (tmp_path / "a.txt").write_text("x" * 1000 + "\n" + "x" * 5_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 2 is longer than the limit of 1,000"):
            list(read_lines(tmp_path / "a.txt"))
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def write_aligned_files(directory, source, target, names=("a.de", "a.en")):
    for name, text in zip(names, (source, target), strict=True):
        (directory / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(text.encode()))
    return ",".join(str(directory / name) for name in names)


@pytest.mark.parametrize("names", [("a.de", "a.en"), ("a, b.de.gz", "a, b.en")])
@pytest.mark.parametrize(("start", "newline", "end"), [("", "\n", "\n"), ("\ufeff", "\r\n", ""), ("", "\n", "\n\n \n")])
def test_aligned_files_ignore_formatting_differences(tmp_path, names, start, newline, end):
    data = write_aligned_files(tmp_path, start + newline.join(GERMAN) + end, "\n".join(ENGLISH), names)
    assert read_parallel(data, FIELDS).values == {"source": GERMAN, "target": ENGLISH}
    assert read_parallel(data, FIELDS[:1]).values == {"source": GERMAN}


def test_invalid_file_pairs_are_rejected(tmp_path):
    data = write_aligned_files(tmp_path, "a\nb\nc\n", "a\nb\n")
    with pytest.raises(InputError, match=r"a\.de has 3 lines, but .*a\.en has 2"):
        read_parallel(data, FIELDS)
    with pytest.raises(InputError, match=r"no file or directory '[^,]*a\.enx'"):
        read_parallel(data + "x", FIELDS)
    with pytest.raises(InputError, match="`columns` does not apply"):
        read_parallel(data, FIELDS, ReadOptions(columns={"source": 2}))
    with pytest.raises(InputError, match="is a table"):
        read_parallel(write_aligned_files(tmp_path, "a", "b", ("a.csv", "b.csv")), FIELDS)


def test_file_name_with_comma_is_one_table(tmp_path):
    (path := tmp_path / "en,zh.txt").write_text('Hi.\t嗨。\n"Go," I said.\t走吧。\n', encoding="utf-8")
    assert read_parallel(path, FIELDS).values["source"] == ["Hi.", '"Go," I said.']
    assert read_parallel(path, FIELDS, ReadOptions(columns={"source": 2, "target": 1})).values["source"] == [
        "嗨。",
        "走吧。",
    ]


@pytest.mark.parametrize(
    ("columns", "source"),
    [({}, "Hund"), ({"source": "en"}, "dog"), ({"target": "de"}, "dog"), ({"source": "translation.en"}, "dog")],
)
def test_translation_column_resolves_languages(tmp_path, columns, source):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(NESTED[0]))
    for data in (NESTED, datasets.Dataset.from_list(NESTED), path):
        rows = read_parallel(data, FIELDS, ReadOptions(columns=columns))
        assert rows.values == {"source": [source], "target": [*{"Hund", "dog"} - {source}]}
        assert read_parallel(data, FIELDS[:1], ReadOptions(saved_columns=rows.columns)).values == {"source": [source]}


def test_ambiguous_languages_are_rejected():
    with pytest.raises(InputError, match="'de', 'en', 'fr'"):
        read_parallel([{"translation": {"de": "a", "en": "b", "fr": "c"}}], FIELDS)
    with pytest.raises(InputError, match="'de', 'en'"):
        read_parallel(
            NESTED, FIELDS, ReadOptions(saved_columns={"source": ["translation.fr"], "target": ["translation.en"]})
        )


@pytest.mark.parametrize("marker", ["NA", "#N/A", "NULL"])
def test_missing_value_marker_as_target_is_rejected(marker):
    fields = FieldSpec("source"), FieldSpec("target", "cells")
    with pytest.raises(InputError, match=f"item 2: the target '{marker}' may be a missing value"):
        read_pairs(DataSource([("a", "b"), ("c", marker)]), fields, None, "train")
    rows = read_pairs(DataSource([("zero", "null"), ("c", f'["{marker}"]'), (marker, marker)]), fields, None, "train")
    assert rows.values["target"] == ["null", marker, marker]
