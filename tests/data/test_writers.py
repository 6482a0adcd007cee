import csv
import datetime
import gzip
import json
from pathlib import Path

import pytest

from hf_gpt1_lstm.data.writers import write_records
from hf_gpt1_lstm.errors import InputError


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.TSV", "\t")])
def test_tables_keep_text_and_numbers_but_no_formula(tmp_path, name, delimiter):
    plain = ['a,"b"\tc\nd\re', "好吃", "-1", "", "x;=1", "-", " -- ", "+", "=", "@"]
    formulas = ["=1+1", "+A1", "-A1", "@SUM(1)", " =1", "\t=1", "-1+1", "--A1", "- A1", "==", "-+-\n=1"]
    write_records(({"text": text, "n": -2.5, "=p": {"a": [1]}} for text in plain + formulas), tmp_path / name)
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as stream:
        header, *rows = csv.reader(stream, delimiter=delimiter)
    assert header == ["text", "n", "'=p"]
    assert rows == [[text, "-2.5", '{"a": [1]}'] for text in plain + [f"'{text}" for text in formulas]]


@pytest.mark.parametrize("count", [0, 2])
def test_json_is_valid_even_with_infinity(tmp_path, count):
    records = [{"text": "=好", "p": [float("inf")]}] * count
    expected = [{"text": "=好", "p": [None]}] * count
    write_records(records, tmp_path / "a.json")
    write_records(records, tmp_path / "a.out.gz")
    assert json.loads((tmp_path / "a.json").read_bytes()) == expected
    assert list(map(json.loads, gzip.decompress((tmp_path / "a.out.gz").read_bytes()).splitlines())) == expected


def test_failed_write_keeps_existing_file(tmp_path):
    def records():
        yield {"a": 1}
        raise KeyboardInterrupt

    (tmp_path / "a.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_records(records(), tmp_path / "a.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_replacing_a_file_keeps_its_links_and_permissions(tmp_path):
    (tmp_path / "a.jsonl").touch(mode=0o600)
    (tmp_path / "link.jsonl").symlink_to("a.jsonl")
    write_records([{"a": 1}], tmp_path / "link.jsonl")
    assert (tmp_path / "a.jsonl").read_text() == '{"a": 1}\n'
    assert (tmp_path / "a.jsonl").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", ["missing/a.csv", "."])
def test_invalid_path_is_rejected_before_consuming_records(tmp_path, name):
    records = iter([{"a": 1}])
    with pytest.raises(InputError, match="Cannot write"):
        write_records(records, tmp_path / name)
    assert list(records) == [{"a": 1}]


@pytest.mark.parametrize(("text", "prefix"), [("plain", b"id"), ("好吃", b"\xef\xbb\xbfid")])
def test_table_has_byte_order_mark_only_if_excel_needs_one(tmp_path, text, prefix):
    write_records([{"id": 1, "text": "a"}, {"id": 2, "text": text}], tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_bytes().startswith(prefix)


def test_table_header_is_the_union_of_all_records(tmp_path):
    write_records([{"a": 1}, {"b": datetime.date(2020, 1, 2), "a": b"x"}], tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text() == "a,b\n1,\neA==,2020-01-02\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_raises_input_error():
    with pytest.raises(InputError, match="No space left"):
        write_records([{"a": 1}], "/dev/full")
