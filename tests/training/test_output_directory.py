"""A run changes only the files that a run wrote, and leaves global state unchanged."""

import json
import logging
import os
import random
import shutil
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import torch
from run_cases import load_weights, read_log
from torch.testing import assert_close

from hf_gpt1_lstm import InputError, TrainingError, train
from hf_gpt1_lstm.loading import model_source
from hf_gpt1_lstm.training.loop import TrainingStep

SETTINGS = {"max_steps": 6, "save_steps": 2, "eval_steps": 3, "device": "cpu"}


def train_lm(output_directory, **arguments):
    return tiny.train("lm", output_directory, **SETTINGS | arguments)


def interrupt_lm(output_directory, **arguments):
    original = TrainingStep.__call__

    def run_step(self, batch, step, learning_rate):
        if step == 5:
            raise KeyboardInterrupt
        return original(self, batch, step, learning_rate)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingStep, "__call__", run_step)
        train_lm(output_directory, **arguments)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def edit_record(directory, edit):
    record = json.loads((directory / "run.json").read_bytes())
    edit(record)
    (directory / "run.json").write_text(json.dumps(record))


def test_failed_overwrite_keeps_previous_files_and_resumes(tmp_path, capsys):
    out = train_lm(tmp_path / "out", tracker="tensorboard").out
    previous_files = read_files(out)
    with pytest.raises(TrainingError, match="finite"):
        train_lm(out, overwrite=True, learning_rate=1e30)
    interrupt_lm(out, overwrite=True, seed=1)
    with pytest.raises(InputError, match="holds a finished run"):
        train_lm(out)
    assert previous_files.items() < read_files(out).items()
    train_lm(out, overwrite=True, seed=1)
    assert "Resuming from step 4." in capsys.readouterr().err
    expected = train_lm(tmp_path / "expected", seed=1).out
    assert sorted(os.listdir(out)) == sorted(os.listdir(expected)) and read_log(out) == read_log(expected)  # noqa: PTH208
    assert_close(load_weights(out), load_weights(expected), atol=0, rtol=0)


def test_added_and_edited_files_survive_resuming_and_overwriting(tmp_path):
    interrupt_lm(tmp_path, tracker="tensorboard")
    (tmp_path / "trackers").mkdir()
    added = dict.fromkeys(
        ["README.md", "loss.png", "trackers/user_data.txt", "checkpoints/step-4/notes.txt"], b"user_data"
    )
    for name, content in added.items():
        (tmp_path / name).write_bytes(content)
    train_lm(tmp_path, tracker="tensorboard")
    assert "](loss.1.png)" in (tmp_path / "README.1.md").read_text()
    for name in ("README.1.md", "metrics.jsonl"):
        (tmp_path / name).write_bytes(b"user_data")
    train_lm(tmp_path, overwrite=True)
    assert {name for name, content in read_files(tmp_path).items() if content == b"user_data"} == {
        *("README.md", "README.1.md", "loss.png", "metrics.jsonl.backup", "trackers/user_data.txt"),
        "checkpoints/step-4.backup/notes.txt",
    }
    assert not list(tmp_path.rglob("events.*"))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "modeling_heads.py", "processor_config.json"])
def test_edited_model_file_is_rejected_before_training(name, trained, tmp_path):
    out = shutil.copytree(trained("lm"), tmp_path / "out")
    (out / name).write_text("user_data")
    expected = read_files(out)
    with pytest.raises(InputError, match=f"{name} was edited"):
        train_lm(out, overwrite=True)
    assert read_files(out) == expected


def test_overwriting_record_without_digests_keeps_edits(trained, tmp_path):
    out = shutil.copytree(trained("lm"), tmp_path / "out")
    edit_record(out, lambda record: record.pop("digests"))
    for name in ("README.md", "tokenizer_config.json"):
        (out / name).write_text("user_data")
        os.utime(out / name, (0, (out / "run.json").stat().st_mtime + 1))
    train_lm(out, overwrite=True)
    assert (out / "README.md").read_text() == (out / "tokenizer_config.json.backup").read_text() == "user_data"
    assert len(list(out.glob("*.backup"))) == 1


@pytest.mark.parametrize("name", ["README.md", "metrics.jsonl", "trackers", "model.safetensors", ".gpt1-lstm.lock"])
def test_symbolic_links_are_not_written_through(name, tmp_path):
    interrupt_lm(out := tmp_path / "out")
    (target := tmp_path / "target").write_text("user_data")
    (out / name).unlink(missing_ok=True)
    (out / name).symlink_to(target)
    if name == "README.md":
        train_lm(out)
    else:
        with pytest.raises(InputError, match=name):
            train_lm(out)
    assert (out / name).is_symlink() and target.read_text() == "user_data"


def test_checkpoint_inside_output_directory_is_rejected_as_model(tmp_path):
    interrupt_lm(tmp_path)
    with pytest.raises(InputError, match="would delete"):
        train("lm", tiny.task_rows("lm"), tmp_path, model=tmp_path / "checkpoints/best-3", overwrite=True)


def test_system_files_are_accepted_and_all_files_have_one_mode(tmp_path):
    for name in (".DS_Store", "Thumbs.db", ".gitkeep"):
        (tmp_path / name).touch()
    for action in (interrupt_lm, train_lm):
        action(tmp_path)
        assert len({stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()}) == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_resumed_run_keeps_its_tokenizer(overwrite, tmp_path, monkeypatch, capsys):
    interrupt_lm(tmp_path)
    edit_record(tmp_path, lambda record: [record[key].pop("extend_vocabulary") for key in ("defaults", "settings")])
    monkeypatch.setattr(model_source, "build_tokenizer", lambda *_: pytest.fail("the tokenizer was rebuilt"))
    train_lm(tmp_path, overwrite=overwrite)
    assert "Resuming from step 4." in capsys.readouterr().err


def test_concurrent_runs_match_sequential_runs_and_restore_global_state(tmp_path):
    def get_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        levels = [logging.getLogger(name).level for name in ("", "transformers", "hf_gpt1_lstm")]
        return generators, levels, list(warnings.filters), dict(os.environ), torch.get_num_threads()

    expected = [load_weights(train_lm(tmp_path / f"sequential-{seed}", seed=seed)) for seed in range(3)]
    torch.rand(1)
    expected_state = get_state()
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda seed: train_lm(tmp_path / f"concurrent-{seed}", seed=seed), range(3)))
    assert get_state() == expected_state
    assert_close([load_weights(run) for run in runs], expected, atol=0, rtol=0)
