"""What is held out, when a run stops, and which model it starts from by default."""

import io
import json
import random
import sys
from collections import Counter

import pytest
import tiny
from ecosystem import save_upstream_gpt
from run_cases import load_weights, read_log
from torch.testing import assert_close

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.data.splits import split_labeled_rows, split_rows
from hf_gpt1_lstm.loading import vocabulary_coverage
from hf_gpt1_lstm.tasks.base import FineTuningTask
from hf_gpt1_lstm.training import run_config
from hf_gpt1_lstm.training.checkpoints import TrainerState
from hf_gpt1_lstm.training.early_stopping import EarlyStopping
from hf_gpt1_lstm.training.loop import TrainingStep
from hf_gpt1_lstm.utils.report_tables import split_report

VALID = [("the pie was great", "good"), ("the pie was dull", "bad")]


def test_split_starts_at_2000_distinct_rows_and_is_that_of_split_rows():
    assert split_labeled_rows("data", [*range(1999), 0], (), None, 1).validates_on_training_data
    split = split_labeled_rows("data", range(2000), [[str(index % 7)] for index in range(2000)], None, 1)
    assert (split.train, split.valid) == split_rows("data", range(2000), None, 1)


@pytest.mark.parametrize("fraction", [None, 0.4, 0.9])
def test_no_class_loses_most_of_its_rows(fraction):
    rng = random.Random(0)
    classes = [[str(rng.randrange(900)), "common"] for _ in range(2500)]
    split = split_labeled_rows("data", range(2500), classes, fraction, 0)
    totals, kept = Counter(row[0] for row in classes), Counter(classes[index][0] for index in split.train)
    assert split.valid and sorted(split.train + split.valid) == list(range(2500))
    assert all(kept[name] >= (1 if fraction == 0.9 else total / 2) for name, total in totals.items())


def test_small_file_trains_on_every_row_and_reports_training_metrics(tmp_path, capsys):
    run = tiny.train("classification", tmp_path, max_steps=20)
    assert run.validates_on_training_data and run.best_step == 20 and "confidence_intervals" not in run.details
    assert not any("epoch" in record for record in read_log(tmp_path))
    messages, card = capsys.readouterr().err, (tmp_path / "README.md").read_text()
    assert "48 training rows, 0 validation rows" in messages and "measured on training rows" in messages
    assert all("valid_share=0.2" in text for text in (messages, card))
    assert run.metrics == pytest.approx(split_report(ours.evaluate(run, tiny.reviews()))[0], abs=1e-5)


@pytest.mark.parametrize(
    ("patience", "scores", "expected"),
    [
        (2, [1, 2, 2, 3, 1, 3, 9], 6),
        ("auto", [1, 5, *[4] * 98], 33),  # a quarter of the run after the best, and a cooldown of a fifth
        ("auto", [*[1] * 20, *range(2, 82)], None),
        (None, [1] * 100, None),
    ],
)
def test_early_stopping_selects_the_last_step(patience, scores, expected):
    stopping, state, last_step = EarlyStopping(patience, "f1", lower_is_better=False), TrainerState(), None
    for step, score in enumerate(scores, 1):
        state.step, state.progress, state.metrics = step, step / 100, {"f1": score}
        if stopping.update_state(state):
            last_step = state.cooldown[1] if state.cooldown else step
            break
    assert last_step == expected


def interrupt_at_step(monkeypatch, stop_step):
    run_step = TrainingStep.__call__

    def run_or_interrupt(self, batch, step, learning_rate):
        if step == stop_step:
            monkeypatch.setattr(TrainingStep, "__call__", run_step)
            raise KeyboardInterrupt
        return run_step(self, batch, step, learning_rate)

    monkeypatch.setattr(TrainingStep, "__call__", run_or_interrupt)


def test_early_stopping_decays_the_learning_rate_and_resumes(tmp_path, monkeypatch):
    settings = {"valid": VALID, "max_steps": 60, "eval_steps": 3, "save_steps": 5, "learning_rate": 1e-7}
    assert tiny.train("classification", tmp_path / "whole", **settings).steps == 22
    rates = {record["step"]: record["learning_rate"] for record in read_log(tmp_path / "whole") if "loss" in record}
    assert rates[22] < rates[18] / 4
    for step in (12, 21):
        interrupt_at_step(monkeypatch, step)
        with pytest.raises(KeyboardInterrupt):
            tiny.train("classification", tmp_path / "resumed", **settings)
    tiny.train("classification", tmp_path / "resumed", **settings)
    assert read_log(tmp_path / "resumed") == read_log(tmp_path / "whole")
    assert_close(load_weights(tmp_path / "resumed"), load_weights(tmp_path / "whole"), atol=0, rtol=0)


def test_language_model_stops_early_only_on_request(tmp_path):
    settings = {"max_steps": 16, "eval_steps": 1, "learning_rate": 0, "valid": ["a pie was great"]}
    assert tiny.train("lm", tmp_path / "default", **settings).steps == 16
    assert tiny.train("lm", tmp_path / "stopped", early_stopping_patience=2, **settings).steps == 3


@pytest.fixture
def released_gpt1(tmp_path, monkeypatch):
    """A stand-in whose whole words are the single letters."""
    save_upstream_gpt(directory := tmp_path / "gpt1")
    monkeypatch.chdir(tmp_path)
    for module in (run_config, vocabulary_coverage):
        monkeypatch.setattr(module, "RELEASED_GPT1", "./gpt1")
    monkeypatch.setattr(FineTuningTask, "default_model", "./gpt1")
    return directory


@pytest.mark.usefixtures("released_gpt1")
@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["A b c de", "@someone #longhashtag https://example.org/path i"], True),
        (["a b fragments"], False),
        (["a b да нет"], False),
        (["a b 😍 😍 😍"], False),
    ],
)
def test_coverage_counts_the_letters_of_whole_words(texts, expected):
    assert vocabulary_coverage.is_covered_by_gpt1(texts) == expected


def test_default_model_follows_the_text_from_standard_input_and_on_resume(released_gpt1, monkeypatch, capsys):
    english = iter([("a b", "good"), ("c d", "bad")])
    assert isinstance(ours.load_model(ours.train("classification", english, "en", max_steps=1)).config, ours.GPT1Config)

    for file in released_gpt1.iterdir():
        file.unlink()  # another script needs none of its files
    settings = {"max_steps": 3, "save_steps": 1, "hidden_size": 8, "precision": "fp32"}

    def train_from_standard_input():
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("text,label\n好吃,好\n难吃,差\n".encode())))
        return ours.train("classification", "-", "zh", **settings)

    interrupt_at_step(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        train_from_standard_input()
    capsys.readouterr()
    assert json.loads((train_from_standard_input().out / "run.json").read_text())["model"] == "lstm"
    messages = capsys.readouterr().err
    assert messages.count("an LSTM is trained from scratch") == 1 and "Resuming from step 2" in messages


def test_small_multiple_choice_file_is_split(tmp_path):
    assert not tiny.train("multiple-choice", tmp_path, max_steps=1).validates_on_training_data


def test_labeled_validation_size_is_five_times_the_root_of_the_row_count():
    splits = (split_labeled_rows("data", range(10_000), (), None, 0, is_legacy) for is_legacy in (False, True))
    assert [len(split.valid) for split in splits] == [500, 1000]
