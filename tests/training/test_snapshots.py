"""Models that a run keeps along the way."""

import pytest
import tiny
import torch

from hf_gpt1_lstm import InputError, load_model, score
from hf_gpt1_lstm.training.checkpoints import CheckpointManager

# The learning rate does not depend on the run's length, so a shorter run is a prefix of a longer one.
SETTINGS = {"schedule": "constant", "warmup_share": 0, "average_start": None, "dropout_ramp_epochs": 0}


def list_steps(directory):
    return sorted(int(path.name.removeprefix("step-")) for path in directory.iterdir())


def test_snapshots_survive_a_crash_and_equal_a_shorter_run(tmp_path, monkeypatch):
    settings, save_snapshot = (
        SETTINGS | {"max_steps": 5, "snapshot_steps": "powers-of-two"},
        CheckpointManager.save_snapshot,
    )

    def crash_at_step_4(checkpoints, step):
        if step == 4:
            raise MemoryError
        save_snapshot(checkpoints, step)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(CheckpointManager, "save_snapshot", crash_at_step_4)
        tiny.train("lm", tmp_path / "run", **settings)
    snapshots = tmp_path / "run" / "snapshots"
    assert list_steps(snapshots) == [0, 1, 2]
    tiny.train("lm", tmp_path / "run", **settings)
    assert list_steps(snapshots) == [0, 1, 2, 4, 5]

    expected = load_model(tiny.train("lm", tmp_path / "short", **SETTINGS, max_steps=4, eval_steps=4))
    torch.testing.assert_close(load_model(snapshots / "step-4").state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert score(snapshots / "step-0", None, ["the soup"]) != score(expected, None, ["the soup"])


def test_overwriting_a_run_keeps_its_snapshots_apart(tmp_path):
    tiny.train("lm", tmp_path, max_steps=4, snapshot_steps=3)
    with pytest.raises(InputError, match="would delete or move"):
        tiny.ours.train("lm", tiny.task_rows("lm"), tmp_path, model=tmp_path / "snapshots" / "step-3", overwrite=True)
    tiny.train("lm", tmp_path, max_steps=1, overwrite=True)
    assert list_steps(tmp_path / "snapshots.backup") == [0, 3, 4]
    assert not (tmp_path / "snapshots").exists()


def test_snapshots_of_a_lora_run_have_merged_weights(trained, tmp_path):
    settings = SETTINGS | {"lora_rank": 2, "max_steps": 2, "eval_steps": 2, "snapshot_steps": 2, "precision": "fp32"}
    run = tiny.ours.train("lm", tiny.task_rows("lm"), tmp_path, model=trained("lm"), **settings)
    first, last = (load_model(tmp_path / "snapshots" / f"step-{step}").state_dict() for step in (0, 2))
    torch.testing.assert_close(first, load_model(trained("lm")).state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(last, load_model(run).state_dict(), atol=0, rtol=0)
    assert any(not first[name].equal(last[name]) for name in first)
