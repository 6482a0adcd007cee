"""The card that a run writes."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny_images
import transformers
import yaml
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from mock_hub import hub  # noqa: F401
from PIL import Image
from tiny_images import feature_cache  # noqa: F401

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.hub.cards import describe_validation, prepare_card_for_upload, rewrite_card, write_card
from hf_gpt1_lstm.loading.model_source import ModelSource
from hf_gpt1_lstm.plots.loss_curves import read_curves
from hf_gpt1_lstm.tasks.registry import TASKS, load_task_model

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = ["\n---\n", "\n# ", "```", "<img src=x>", "![a](b)", "|", "**", "_", "\\", "&amp;", "{{ 1 }}", ": ", "'", "~~"]
PIPELINE_INPUTS = {
    "multiple-choice": ("the soup was", ["great", "dull"]),
    "entailment": {"text": "the soup was great", "text_pair": "good"},
    "similarity": {"text": "the soup was great", "text_pair": "it was good"},
    "captioning": "photo.jpg",
}


@pytest.mark.usefixtures("hub")
@pytest.mark.filterwarnings("ignore:Use 'content=")  # the Hub client's call to httpx
@pytest.mark.parametrize("task", TASKS)
def test_card_snippets_and_pipeline_tag_work(task, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if task == "captioning":
        table, backbone = tiny_images.save_table(tmp_path / "data", 8), tiny_images.save_backbone(tmp_path / "net")
        directory = ours.train(task, table, tmp_path / "out", model=backbone, max_steps=2, **tiny_images.SETTINGS).out
        tiny_images.image("red").save("photo.jpg")
    else:
        directory = trained(task)
    card = prepare_card_for_upload((directory / "README.md").read_text(encoding="utf-8"), directory.as_posix())
    with_package, without_package = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    capsys.readouterr()
    exec(with_package, {})
    assert capsys.readouterr().out
    exec(without_package, names := {})
    assert type(names["model"]).__name__ in card
    ours.push(directory, "ada/m")
    assert transformers.pipeline(model="ada/m")(PIPELINE_INPUTS.get(task, "the soup was great"))


@pytest.fixture(scope="module")
def render_card(trained, tmp_path_factory):
    """The card of a classifier, with parts of its run replaced."""
    directory, out = trained("classification"), tmp_path_factory.mktemp("card")
    task, model, _ = load_task_model(directory)
    record = json.loads((directory / "run.json").read_bytes()) | {"validation": {"kind": "held-out"}}

    def render(data="rows.csv", base_model="lstm", label="bad", **changes):
        model.config.id2label = {0: label, 1: "good"}
        model_source = ModelSource(base_model, ours.LSTMConfig, None if base_model == "lstm" else model.config)
        write_card(out, task, model, model_source, data, record | changes)
        return (out / "README.md").read_text(encoding="utf-8")

    return render


def parse_card(card):
    _, header, body = re.split(r"^---$", card, flags=re.MULTILINE)
    tokens = MARKDOWN.parse(body)
    return yaml.safe_load(header), [leaf for token in tokens for leaf in token.children or [token]]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*MARKUP, "\r", "\x85", "\udcff", "\0", "é"]), max_size=6).map("".join))
def test_card_escapes_user_text(render_card, text):
    text = f"a{text}z"
    header, leaves = parse_card(render_card(data=text, label=text, recipe=text, settings={"cell": text}))
    plain_header, plain_leaves = parse_card(render_card(recipe="plain", settings={"cell": "lstm"}))
    assert header.keys() == plain_header.keys()
    assert [leaf.type for leaf in leaves] == [leaf.type for leaf in plain_leaves]
    expected_name = " ".join(re.sub("[\udcff\0]", " ", text).split())
    assert header["model-index"][0]["results"][0]["dataset"]["name"] == expected_name
    assert sum(expected_name in leaf.content for leaf in leaves) == 4


def test_hub_ids_become_metadata_and_local_paths_do_not(render_card, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ModelCard(render_card("nyu-mll/glue:cola@train", "openai-community/openai-gpt")).data
    assert (data.datasets, data.base_model) == (["nyu-mll/glue"], "openai-community/openai-gpt")
    Path("private/start").mkdir(parents=True)
    for name in ("a.de", "a.en"):
        Path("private", name).touch()
    names = {"private/a.de,private/a.en": "a.de, a.en", "private/start": "start", "private-gone/a.tsv": "a.tsv"}
    for data_name, expected_name in names.items():
        card = render_card(data_name, "private/start", recipe="private/mine.toml")
        assert f"on {expected_name}, starting from start." in card and "recipe mine.toml" in card
        assert "private" not in card and "base_model" not in card and "datasets" not in card


def test_rewrite_card_reproduces_card_and_keeps_edits(trained, tmp_path):
    directory = Path(shutil.copytree(trained("classification"), tmp_path / "run"))
    before = {name: (directory / name).read_bytes() for name in ("README.md", "loss.png")}
    for name in before:
        (directory / name).unlink()
    rewrite_card(directory, "The data")
    assert {name: (directory / name).read_bytes() for name in before} == before
    assert "](loss.png)" in before["README.md"].decode() and Image.open(directory / "loss.png").info.keys() <= {"dpi"}
    result = json.loads((directory / "run.json").read_bytes())["result"]
    kept = [result["best_step"], result["metrics"]["accuracy"]]
    assert kept in read_curves(directory / "metrics.jsonl")["valid_accuracy"].tolist()
    with pytest.raises(ours.InputError, match="no finished run"):
        rewrite_card(tmp_path, "rows.csv")
    rewrite_card(directory, "other.csv")
    assert "other.csv" in (directory / "README.md").read_text()
    (directory / "README.md").write_text("mine")
    rewrite_card(directory, "third.csv")
    assert (directory / "README.md").read_text() == "mine" and "third.csv" in (directory / "README.1.md").read_text()


@pytest.mark.parametrize(
    ("valid", "is_training_data", "expected", "text"),
    [
        (None, False, {("ada/rows", "held-out")}, "on rows held out from the training data"),
        ("ada/other@dev", False, {("ada/other", "dev")}, "the validation data (ada/other"),
        ("/private/dev.csv", False, {("custom", "validation")}, "the validation data (dev.csv)"),
        ("ada/rows@train", True, set(), "These are training metrics"),
    ],
)
def test_card_names_validation_data(render_card, valid, is_training_data, expected, text):
    card = ModelCard(render_card("hf://datasets/ada/rows", validation=describe_validation(valid, is_training_data)))
    assert {(result.dataset_type, result.dataset_split) for result in card.data.eval_results or ()} == expected
    assert text in card.text
