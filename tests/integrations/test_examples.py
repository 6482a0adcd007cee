"""The scripts in examples/, on tiny models."""

import csv
import runpy
from pathlib import Path

import datasets
import pytest
import tiny
import torch
from ecosystem import save_upstream_gpt

import hf_gpt1_lstm as ours


def load_example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"]


def test_trainer(trained, tmp_path, monkeypatch):
    pretrained = trained("lm", "gpt1")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    with (tmp_path / "reviews.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *(row.values() for row in tiny.reviews(320))])
    torch.manual_seed(0)
    metrics = load_example("trainer")(str(pretrained), str(tmp_path / "reviews.csv"), str(tmp_path / "out"), 2e-3, 12)
    assert metrics["eval_accuracy"] == 1
    assert ours.evaluate(tmp_path / "out", tiny.reviews(20, seed=1))["accuracy"] == 1


def test_accelerate_loop(tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(tiny.task_rows("lm")))
    load_example("accelerate_loop")(str(tmp_path / "lines.txt"), str(tmp_path / "out"), epochs=30, width=128)
    grammatical, scrambled = ours.score(tmp_path / "out", None, ["the soup was dull", "the was dull soup"])
    assert grammatical.logprob > scrambled.logprob + 2


def test_from_stock_gpt(tmp_path):
    upstream = save_upstream_gpt(tmp_path / "upstream")
    text = load_example("from_stock_gpt")(str(tmp_path / "upstream"), str(tmp_path / "out"))
    tokenizer = ours.load_tokenizer(tmp_path / "out")
    ids = upstream.generate(**tokenizer("She didn't", return_tensors="pt"), max_new_tokens=8, do_sample=False)
    assert text.lower() == tokenizer.decode(ids[0], skip_special_tokens=True).strip()


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_every_example_has_test(path):
    assert f"test_{path.stem}" in globals()
