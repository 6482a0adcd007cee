"""The benchmark's own logic, on tiny models. Nothing here depends on how long anything takes."""

import importlib
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[2]))

from scripts.benchmarks import checks, harness, report
from scripts.benchmarks.harness import Row, Side
from scripts.benchmarks.registry import ROWS
from scripts.benchmarks.rows.gpt1_training import select_typical_batches
from scripts.benchmarks.synthetic import build_tiny_context
from scripts.benchmarks.worker import Timer

SIDES = """
import os, sys

def note(clock, log, name, laps):
    clock.pause(pid=os.getpid(), huge_pages=os.environ.get("THP_MEM_ALLOC_ENABLE"))
    for _ in range(laps):
        print("noise")
        with open(log, "a") as file:
            file.write(name)
        clock.lap()

def crash(clock):
    clock.pause()
    raise ValueError("the cause")

def impure(clock):
    sys.modules["hf_gpt1_lstm"] = sys
    clock.pause()
"""


@pytest.fixture
def sides(tmp_path, monkeypatch):
    (tmp_path / "mock_sides.py").write_text(SIDES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(harness, "SETTLE_SECONDS", 0)
    return importlib.import_module("mock_sides")


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return build_tiny_context(tmp_path_factory.mktemp("bench"))


def run_in_process(row):
    measurements = {side.name: {"seconds": []} for side in row.sides}
    for side in row.sides:
        assert (
            b"hf_gpt1_lstm" not in pickle.dumps(side.workload) or side.is_ours
        )  # a peer's process must not need our package
        side.workload(Timer(partial(harness.collect_message, measurements[side.name]), "cpu"))
    return harness.summarize_case(row, measurements)


def test_sides_alternate_in_separate_processes(sides, tmp_path):
    note = partial(sides.note, log=tmp_path / "log")
    both = [Side("a", partial(note, name="a", laps=3), tuned=True), Side("b", partial(note, name="b", laps=2))]
    a, b = harness.measure(both, "cpu").values()
    assert (tmp_path / "log").read_text() == "ababa"
    assert (len(a["seconds"]), len(b["seconds"])) == (3, 2)
    assert (a["huge_pages"], b["huge_pages"]) == ("1", None)
    assert a["pid"] != b["pid"]
    assert 1e6 < a["memory"] < 1e8  # its own peak, and not this large process's


@pytest.mark.parametrize(("name", "message"), [("crash", "the cause"), ("impure", "imported hf_gpt1_lstm")])
def test_failing_peer_raises(sides, name, message):
    with pytest.raises(RuntimeError, match=message):
        harness.measure([Side("peer", getattr(sides, name))], "cpu")


@pytest.mark.parametrize("name", [name for name in ROWS if name not in ("ptb", "translation", "beam-search")])
def test_sides_compute_equal_results(context, name):
    result = run_in_process(ROWS[name][1](context))
    assert result["problem"] is None
    rounds = {"zero-shot": {1}} | {row: {2, 4} for row in ("story-cloze", "mrpc", "sst-2")}  # quick sides get more
    expected = {6} if name.startswith("lstm") else rounds.get(name, {2})
    assert {len(side["seconds"]) for side in result["sides"].values()} == expected


def test_missed_perplexity_target_gives_no_ratio(context):
    result = run_in_process(ROWS["ptb"][1](context))
    assert "test perplexity" in result["problem"]
    assert not list(report.ratios({"ptb": result}))


def test_beam_search_uses_the_model_of_the_translation_row(context):
    with pytest.raises(FileNotFoundError, match="translation"):
        ROWS["beam-search"][1](context)
    for name in ("translation", "beam-search"):
        assert "BLEU" in run_in_process(ROWS[name][1](context))["sides"]["ours"]["check"]


@pytest.mark.parametrize("wrong", [2.1, float("nan")])
def test_checks_reject_unequal_results_except_at_reduced_precision(wrong):
    exact, other = {"loss": 2.0, "logprobs": [2.0, 5.0]}, {"loss": wrong, "logprobs": [wrong, 5.0]}
    for check in (checks.check_equal_losses, checks.check_equal_logprobs):
        with pytest.raises(harness.CheckError):
            check({"ours": exact, "peer": other})
    assert checks.format_logprob_error("peer int8", [2.1, 5.0], [2.0, 5.0]) == "error 0.05 mean, 0.1 most"


def test_grouped_and_mixed_batches_hold_equal_work():
    lengths = np.random.default_rng(0).geometric(0.1, 5000) + 2
    mixed, grouped = (lengths[batches] for batches in select_typical_batches(lengths, 32, 3))
    assert mixed.mean() == pytest.approx(lengths.mean(), rel=0.03)
    assert grouped.mean() == pytest.approx(lengths.mean(), rel=0.03)
    assert np.ptp(grouped) <= 1 and mixed.max(axis=1).min() > 2 * lengths.mean()


def test_report_replaces_the_text_between_markers(tmp_path):
    def stored(row, **seconds):
        measurements = {name: {"seconds": values, "memory": 2e9} for name, values in seconds.items()}
        return harness.summarize_case(row, measurements) | {"hardware": "a machine"}

    probes = [Side("fp32", print, rate=(100, "GFLOP/s")), Side("memory", print, "memory", rate=(8, "GB/s"))]
    pair = [Side("ours", print), Side("peer", print, scale=10)]
    # Half a second of products, then a second of reading 2e9 weights of 4 bytes.
    row = Row("work", pair, lambda _: {}, [("ours", "peer", 3)], demand=[(50e9, 0), (1, 2e9)])
    results = {
        "limits": stored(Row("limits", probes, lambda _: {}), fp32=[1, 2], memory=[1]),
        "work": stored(row, ours=[1, 2, 9], peer=[1, 0.5, 2]),
    }
    page = tmp_path / "page.md"
    page.write_text(f"Before\n{report.START}\nstale\n{report.END}\nAfter\n")
    assert report.write_tables(results, page)
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "stale" not in text
    assert "| ours against peer | **5.0×** | 3× |" in text
    assert "| ours | 2 s (1 to 9) | 2.0 GB | 75% (bandwidth) |" in text
    report.draw_chart(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
