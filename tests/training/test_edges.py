"""One row, a last batch of one, empty texts and settings that do not apply, in training."""

import math

import pytest
import run_cases
import tiny

import hf_gpt1_lstm as ours

ONE_ROW = {"lm": ["a"], "translation": [("a", "b")], "captioning": [{"image": "train/00.png", "caption": "Red."}]}


@pytest.mark.parametrize(
    ("task", "model"), [("lm", "lstm"), ("lm", "gpt1"), ("translation", "lstm"), ("captioning", "backbone")]
)
def test_single_row_trains_with_validation_data(task, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, settings = ONE_ROW[task], {"max_steps": 3, "model": model}
    if task == "captioning":
        run_cases.save_images(tmp_path)
        settings |= {"freeze_backbone": False, "hidden_size": 8}
    with pytest.raises(ours.InputError, match="valid"):
        ours.train(task, rows, "rejected", **settings)
    assert all(map(math.isfinite, ours.train(task, rows, "run", rows, **settings).metrics.values()))


@pytest.mark.parametrize("family", ["lstm", "gpt1"])
@pytest.mark.parametrize("task", ["lm", "classification", "similarity", "translation"])
def test_empty_texts_train_with_batch_size_one(task, family, tmp_path):
    if (task, family) == ("translation", "gpt1"):
        task = "summarization"
    rows = tiny.task_rows(task, 6)
    rows[1] = "" if task == "lm" else {field: value if field == "label" else "" for field, value in rows[1].items()}
    run = tiny.train(task, tmp_path, family, rows, valid=rows, batch_size=1, epochs=1)
    assert all(math.isfinite(value) for line in run_cases.read_log(run) for value in line.values())


@pytest.mark.parametrize(("task", "rows"), [("lm", ["", " "]), ("translation", [("", "a"), ("b", "")])])
def test_all_empty_texts_are_rejected(task, rows, tmp_path):
    with pytest.raises(ours.InputError, match=r"no text|no row with both"):
        ours.train(task, rows, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("task", ["classification", "translation"])
def test_setting_of_other_task_warns_and_has_no_effect(task, tmp_path, caplog):
    other_settings = {"sampled_softmax": 4, "dropout_ramp_epochs": 2, "label_base": 1, "mark_capitals": True}
    baseline = tiny.train(task, tmp_path / "baseline", max_steps=2)
    assert "no effect" not in caplog.text
    changed = tiny.train(task, tmp_path / "changed", max_steps=2, **other_settings)
    assert [message.split()[0] for message in caplog.messages if f"no effect on {task}" in message] == [*other_settings]
    assert (baseline.out / "model.safetensors").read_bytes() == (changed.out / "model.safetensors").read_bytes()


def test_setting_of_same_task_does_not_warn(tmp_path, caplog):
    tiny.train("lm", tmp_path, max_steps=1, sampled_softmax=4, dropout_ramp_epochs=2)
    assert "no effect" not in caplog.text
