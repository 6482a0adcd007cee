"""SIGKILL at random times, and a write that the kernel fails."""

import json
import random
import shutil
import signal
import sys

import pytest
import run_cases
from run_cases import read_log, start_process, wait_for_exit

from hf_gpt1_lstm.tasks.registry import TASKS
from hf_gpt1_lstm.training.output_directory import TEMPORARY_DIRECTORY

if sys.platform != "linux":
    pytest.skip("needs fork and Linux's signals", allow_module_level=True)

import faults

# A phase, and the maximum index of the call that is killed.
KILLS = [("step", 4), ("checkpoint", 1), ("start", 0), ("checkpoint", 2), ("final save", 0), ("finalization", 0)]


def test_cases_cover_every_task():
    assert {task for task, *_ in run_cases.CASES.values()} == TASKS.keys()


def read_result(directory):
    record = json.loads((directory / "run.json").read_bytes()).get("result")
    return record and (
        record["metrics"],
        record["best_step"],
        (directory / "model.safetensors").read_bytes(),
        read_log(directory),
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("case", sorted(TASKS))
def test_repeatedly_killed_run_matches_uninterrupted_run(case, seed, tmp_path, record_property):
    rng, out = random.Random(f"{case}{seed}"), tmp_path / "killed"
    if case == "captioning":
        run_cases.save_images(tmp_path)
    expected = read_result(run_cases.train_case(case, tmp_path, tmp_path / "expected").out)
    shutil.rmtree(tmp_path / "features", ignore_errors=True)
    for phase, max_call_index in KILLS:
        kill_point = phase, rng.randint(0, max_call_index), rng.random(), rng.random() < 0.5
        assert wait_for_exit(start_process(faults.train_and_kill, case, tmp_path, out, *kill_point)) == -signal.SIGKILL
        record_property(phase, sorted(path.name for path in (out / TEMPORARY_DIRECTORY).glob("*") if path.is_dir()))
    if not read_result(out):  # the last kill may come after the result is recorded
        run_cases.train_case(case, tmp_path, out)
    assert read_result(out) == expected


def test_full_disk_raises_and_run_resumes(tmp_path, capsys):
    out, message = tmp_path / "out", tmp_path / "message"
    assert wait_for_exit(start_process(faults.train_on_full_disk, "lm", tmp_path, out, message)) == faults.FAILED
    assert "File too large" in message.read_text() and "repeat the command to resume" in message.read_text()
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["best-3", "step-4"]
    run_cases.train_case("lm", tmp_path, out)
    assert "Resuming from step 4." in capsys.readouterr().err
    assert read_result(out) == read_result(run_cases.train_case("lm", tmp_path, tmp_path / "expected").out)
