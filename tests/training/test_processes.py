"""Two processes on loopback, compared with one process."""

import json
import os
import signal
import subprocess
import sys

import pytest
import run_cases
from run_cases import CASES, find_free_port, load_weights, read_log, start_process, wait_for_exit
from torch.testing import assert_close

if sys.platform != "linux":
    pytest.skip("needs fork and Linux's name for loopback", allow_module_level=True)

import faults
import launched

LAUNCHERS = {
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --mixed_precision no "
    "--main_process_ip 127.0.0.1 --main_process_port",
    "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
}


@pytest.fixture(scope="module", params=["accelerate", pytest.param("torchrun", marks=pytest.mark.slow)])
def root(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    run_cases.save_images(root)
    (root / "text.txt").write_text("\n".join(run_cases.build_rows("lm")))
    command = [sys.executable, "-m", *LAUNCHERS[request.param].split(), str(find_free_port()), launched.__file__, root]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, "".join([result.stderr, *(path.read_text() for path in root.glob("stderr-*"))])
    return root


@pytest.mark.parametrize("case", CASES)
def test_two_processes_split_rows_and_match_one_process(root, case):
    expected = launched.train_and_count(case, root, root / "one" / case)
    main, other = (json.loads((root / f"work-{rank}").read_text())[case] for rank in (0, 1))
    assert_close(load_weights(root / "two" / case), load_weights(root / "one" / case), atol=2e-5, rtol=1e-4)
    for two, one in zip(read_log(root / "two" / case), read_log(root / "one" / case), strict=True):
        assert two == pytest.approx(one, rel=1e-3)
    assert main["metrics"] == other["metrics"] == pytest.approx(expected["metrics"], rel=1e-3)
    assert [main["rows"], other["rows"]] == [
        [(n + 1) // 2 for n in expected["rows"]],
        [n // 2 for n in expected["rows"]],
    ]
    assert (main["validations"], other["validations"]) == (1, 0)


def test_only_main_process_prints_and_logs(root):
    assert (root / "stdout-1").read_text() == (root / "stderr-1").read_text() == ""
    assert json.loads((root / "stdout-0").read_text()).keys() == {"perplexity", "oov_rate"}
    assert "Training on 2 processes" in (root / "stderr-0").read_text()
    assert len([*(root / "command").rglob("events.*")]) == 1


def run_two_processes(fault, root, **settings):
    port = find_free_port()
    return [
        *map(wait_for_exit, [start_process(faults.train_as_rank, rank, port, fault, root, settings) for rank in (0, 1)])
    ]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    root = tmp_path_factory.mktemp("uninterrupted")
    assert run_two_processes(None, root) == [0, 0]
    return root / "out"


@pytest.mark.parametrize(
    ("fault", "codes", "message"),
    [
        ("main dies", [-signal.SIGKILL, faults.FAILED], "lost its connection"),
        ("other dies", [faults.FAILED, -signal.SIGKILL], "lost its connection"),
        ("other receives SIGTERM", [faults.INTERRUPTED] * 2, ""),
        ("disk is full", [faults.FAILED] * 2, "File too large"),
    ],
)
def test_fault_in_one_process_stops_both_and_resume_is_bit_identical(fault, codes, message, uninterrupted, tmp_path):
    assert run_two_processes(fault, tmp_path) == codes
    assert all(message in path.read_text() for path in tmp_path.glob("message-*"))
    assert any((tmp_path / "out" / "checkpoints").glob("step-[45]"))
    assert run_two_processes(None, tmp_path) == [0, 0]
    assert_close(load_weights(tmp_path / "out"), load_weights(uninterrupted), atol=0, rtol=0)
    assert read_log(tmp_path / "out") == read_log(uninterrupted)


def test_one_process_resumes_recurrent_state_of_two(tmp_path):
    settings = {"dropout": False, "optimizer": "sgd", "learning_rate": 1.0, "eval_steps": 12}
    assert run_two_processes("other receives SIGTERM", tmp_path, **settings) == [faults.INTERRUPTED] * 2
    runs = [
        run_cases.train_case("lm", tmp_path, tmp_path / name, tokens_per_pass=9, **settings) for name in ("out", "one")
    ]
    assert_close(*map(load_weights, runs))


def test_signal_between_micro_batches_of_one_process_cancels_step_in_both(tmp_path):
    assert run_two_processes("other receives SIGTERM", tmp_path, tokens_per_pass=3) == [faults.INTERRUPTED] * 2
    assert (tmp_path / "out/checkpoints/step-4").is_dir() and not (tmp_path / "out/checkpoints/step-5").exists()


def test_processes_with_different_clocks_stop_at_same_step(tmp_path):
    assert run_two_processes(
        "clocks differ", tmp_path, max_steps=None, max_minutes=8, save_steps=None, eval_steps=99
    ) == [0, 0]
    assert json.loads((tmp_path / "out" / "run.json").read_text())["result"]["steps"] == 8 * 60 / 20


def test_processes_with_different_data_are_rejected(tmp_path):
    assert run_two_processes("data differs", tmp_path) == [faults.REJECTED] * 2
    assert "differ in their data" in (tmp_path / "message-0").read_text()


def test_failed_precondition_in_main_process_stops_both(tmp_path):
    assert run_two_processes("check fails", tmp_path) == [faults.REJECTED] * 2
    assert "Rejected by 0." in (tmp_path / "message-1").read_text()


def test_processes_stop_early_together(tmp_path):
    assert run_two_processes(None, tmp_path, learning_rate=0, early_stopping_patience=1) == [0, 0]
    assert read_log(tmp_path / "out")[-1]["step"] == 6
