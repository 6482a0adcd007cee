"""Hub datasets, read by the real `datasets` from a mock Hub."""

from pathlib import Path

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants
from mock_hub import Repository, build_rate_limit, hub  # noqa: F401

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.readers.rows import read_rows
from hf_gpt1_lstm.errors import InputError

FIELDS = [FieldSpec("text"), FieldSpec("code"), FieldSpec("label", "label")]
CSV = "text,code,label\nNA,007,None\nnull,1e3,n/a\n spaced ,1.10,\n"
EXPECTED = {"text": ["NA", "null", "spaced"], "code": ["007", "1e3", "1.10"], "label": ["None", "n/a", None]}
CLASSIFIER = Path(__file__).parents[2] / "fixtures" / "format-1" / "classification-lstm"
FEATURES = "[{name: text, dtype: string}, {name: code, dtype: float64}, {name: label, dtype: %s}]"


@pytest.fixture
def publish(request, monkeypatch, tmp_path):
    server = request.getfixturevalue("hub")
    for name, value in {
        "HF_ENDPOINT": server.url,
        "HF_HUB_OFFLINE": False,
        "HF_DATASETS_CACHE": tmp_path / "cache",
        "DOWNLOADED_DATASETS_PATH": tmp_path / "downloads",
        # These two would call other hosts.
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
        "USE_PARQUET_EXPORT": False,
    }.items():
        monkeypatch.setattr(datasets.config, name, value)
    HfFileSystem.clear_instance_cache()

    def publish(files, metadata="license: mit"):
        files = files | {"README.md": f"---\n{metadata}\n---\n"}
        server.repos["ada/set"] = Repository(files={name: text.encode() for name, text in files.items()})
        return server

    return publish


def test_hub_csv_matches_local_file_online_and_offline(publish, monkeypatch, tmp_path):
    (tmp_path / "train.csv").write_text(CSV)
    publish({"train.csv": CSV, "test.csv": "text,code,label\nnan,0.50,NA\n"})
    assert (
        read_rows("hf://datasets/ada/set", FIELDS).values
        == read_rows(tmp_path / "train.csv", FIELDS).values
        == EXPECTED
    )
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_rows("ada/set@test", FIELDS).values == {"text": ["nan"], "code": ["0.50"], "label": ["NA"]}
    assert datasets.load_dataset("ada/set")["train"]["code"][0] == 7  # other programs get what they did before


@pytest.mark.filterwarnings("ignore:Both a converter and dtype")
@pytest.mark.parametrize("types", ["", f", features: {FEATURES % 'string'}"], ids=["guessed", "declared"])
def test_hub_config_keeps_files_and_delimiter(publish, types):
    configs = f"[{{config_name: a, data_files: a.csv}}, {{config_name: b, data_files: b.csv, sep: ';'{types}}}]"
    publish({"a.csv": "other\n1\n", "b.csv": CSV.replace(",", ";")}, f"configs: {configs}")
    assert read_rows("hf://datasets/ada/set:b", FIELDS).values == EXPECTED


def test_card_class_names_are_preserved(publish):
    features = FEATURES % "{class_label: {names: ['1', '2']}}"
    publish({"train.csv": "text,code,label\nNA,007,1\nb,2,0\nc,3,-1\n"}, f"dataset_info: {{features: {features}}}")
    rows = read_rows("hf://datasets/ada/set", FIELDS)
    assert rows.values == {"text": ["NA", "b", "c"], "code": ["007", "2", "3"], "label": ["2", "1", None]}
    assert rows.label_names == ["1", "2"]


def test_column_type_may_differ_between_splits(publish):
    publish({"train.csv": "text,code,label\na,1,x\n", "test.csv": "text,code,label\nb,none,y\n"})
    assert read_rows("ada/set@test", FIELDS).values == {"text": ["b"], "code": ["none"], "label": ["y"]}


def test_bare_name_is_on_the_hub_only_if_cached(publish):
    publish({"train.csv": CSV})
    with pytest.raises(InputError, match=r"no file or directory 'ada/set'.*hf://datasets/ada/set"):
        read_rows("ada/set", FIELDS)
    assert read_rows("hf://datasets/ada/set", FIELDS).values == read_rows("ada/set", FIELDS).values == EXPECTED


def test_revision_selects_the_data_online_and_offline(publish, tmp_path):
    server = publish({"train.csv": CSV})
    datasets.Dataset.from_dict({"text": ["converted"], "code": ["1"], "label": ["x"]}).to_parquet(tmp_path / "a")
    parquet_files = {"b/train/0000.parquet": (tmp_path / "a").read_bytes(), "c/train/0000.parquet": b"another config"}
    server.repos["ada/set"].revisions |= {"v1": {"train.csv": b"text,code,label\nold,01,x\n"}}
    server.repos["ada/set"].revisions |= {"refs/convert/parquet": parquet_files}
    assert read_rows("hf://datasets/ada/set:b#refs/convert/parquet", FIELDS).values["text"] == ["converted"]
    expected = {"": EXPECTED["text"], "@train#v1": ["old"]}
    for server.faults in ({}, {"/": 503}):
        for suffix, texts in expected.items():
            assert read_rows(f"hf://datasets/ada/set{suffix}", FIELDS).values["text"] == texts
        [record] = ours.predict(CLASSIFIER, "hf://datasets/ada/set", revision="v1")
        assert record["text"] == "old"
    with pytest.raises(InputError, match="503"):
        read_rows("hf://datasets/ada/set#v2", FIELDS)


def test_dataset_requests_are_retried_and_errors_keep_advice(publish, monkeypatch):
    server = publish({"train.csv": CSV})
    server.faults = {"/tree/": [build_rate_limit(5)]}
    assert read_rows("hf://datasets/ada/set", FIELDS).values == EXPECTED and server.waits == [6]
    server.repos["ada/gated"] = Repository(False, server.repos["ada/set"].files, gated=True)
    monkeypatch.setenv("HF_TOKEN", "")
    with pytest.raises(InputError, match=r"Please log in.*Request access at http.*/datasets/ada/gated"):
        read_rows("hf://datasets/ada/gated", FIELDS)
