"""The commands, as a user types them."""

import csv
import json
import subprocess
import sys
from unittest.mock import Mock

import pytest
import tiny

from hf_gpt1_lstm import __version__, api, predict, score
from hf_gpt1_lstm.cli import load_api


def parse_records(result):
    assert not result[0]
    return [json.loads(line) for line in result[1].splitlines()]


def test_train_evaluate_and_predict(run_command, tmp_path):
    settings = ["--set", "max_steps=40", "--set", "hidden_size=16", "--set", "learning_rate=1e-2"]
    train = ["train", "classification", "--train", "reviews.csv", "--model", "gru", "--out", "run", "--json"]
    assert set(parse_records(run_command(*train, *settings))[0]) >= {"accuracy", "f1", "matthews"}
    assert parse_records(run_command("evaluate", "run", "reviews.csv", "--json"))[0]["accuracy"] == 1
    assert (
        run_command("predict", "run", "--text", "the soup was dull", "--text", "the film was great")[1] == "bad\ngood\n"
    )
    assert run_command("predict", "run", "reviews.csv", "--output", "out.csv") == (0, "")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == [row["label"] for row in tiny.reviews()]


def test_predict_builds_pair_or_question_from_text_options(run_command, trained):
    pair = parse_records(
        run_command("predict", trained("similarity"), "--text", "the soup", "--text", "it was", "--json")
    )
    assert pair == predict(trained("similarity"), [("the soup", "it was")])
    text_options = ["--text", "the soup was poor", "--text", "dull", "--text", "great"]
    assert run_command("predict", trained("multiple-choice"), *text_options)[1] == "1\tgreat\n"


def test_score_returns_one_result_per_line(run_command, trained, tmp_path):
    lines = ["the soup was great", "", "great the zebra"]
    (tmp_path / "lines.txt").write_text("\n".join(lines) + "\n")
    actual = parse_records(run_command("score", trained("lm"), "lines.txt", "--json"))
    assert actual == [record.to_dict() for record in score(trained("lm"), None, lines)]
    assert list(actual[0]) == ["text", "logprob", "tokens", "perplexity", "unknown"]
    assert [line.split("\t")[-1] for line in run_command("score", trained("lm"), "lines.txt")[1].splitlines()][
        1:
    ] == lines
    table = run_command(
        "score", trained("lm"), "--text", "was great", "--context", "the soup", "--per", "word", "--end"
    )[1]
    assert [line.split("\t")[-1] for line in table.splitlines()] == ["text", "was", "great", "</s>"]


def test_score_colors_words_by_surprisal_in_terminal(run_command, trained, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    output = run_command("score", trained("lm"), "--text", "the [bold] soup")[1]
    assert "\x1b[32mthe\x1b[0m" in output
    assert "[bold]" in output


def test_generate_is_seeded_and_respects_position_limit(run_command, trained):
    arguments = ["generate", trained("lm", "gpt1"), "the soup", "--temperature", "1", "--seed", "3"]
    status, text = run_command(*arguments)
    assert status == 0 and text.startswith("the soup") and len(text.split()) > 3
    assert run_command(*arguments)[1] == text
    assert "has 32 positions" in run_command(*arguments, "--max-new-tokens", 99)[0]


def test_help_has_complete_summaries_and_version_matches_package(run_command):
    status, text = run_command("-h")
    assert status == 0 and "predict" in text and "..." not in text.partition("Commands:")[2]
    assert run_command("--version") == (0, f"hf-gpt1-lstm {__version__}\n")


@pytest.mark.parametrize("output", ["out.xlsx", "no/such.csv", "."])
@pytest.mark.parametrize(("verb", "task"), [("predict", "classification"), ("score --rank", "lm")])
def test_invalid_output_is_rejected_before_inference(run_command, trained, monkeypatch, verb, task, output):
    model = trained(task)
    for module, name in [(api, "predict"), (api, "rank")]:
        monkeypatch.setattr(module, name, lambda *arguments, **options: pytest.fail("Inference started."))
    assert "Cannot write" in run_command(*verb.split(), model, "reviews.csv", "--output", output)[0]


@pytest.mark.parametrize(("data", "output"), [("reviews.csv", "~/reviews.csv"), ("~/reviews.csv", "reviews.csv")])
def test_output_rejects_input_spelled_with_tilde(run_command, trained, monkeypatch, tmp_path, data, output):
    model, before = trained("classification"), (tmp_path / "reviews.csv").read_text()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "is the input" in run_command("predict", model, data, f"--output={output}")[0]
    assert (tmp_path / "reviews.csv").read_text() == before


TRAIN = "train classification --model lstm --out run --train "


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (TRAIN + "absent.csv", "absent.csv"),
        (TRAIN + "empty.csv", "empty.csv"),
        (TRAIN + "reviews.csv --column text=body", "body"),
        (TRAIN + "reviews.csv --column text=label --column text=text", "--column text=label,text"),
        (TRAIN + "reviews.csv --valid odd.csv", "odd.csv, line 3 has the label 'meh'"),
        (TRAIN + "reviews.csv --set learningrate=1", "Did you mean 'learning_rate'"),
        (TRAIN + "reviews.csv --set push=ada/m", "--set push is not a setting"),
        (TRAIN + "reviews.csv --set out=other", "--set out is not a setting"),
        (TRAIN + "reviews.csv --set epochs=many", "must be a number"),
        (TRAIN + "reviews.csv --set batch_size=0", "must be > 0"),
        (TRAIN + "reviews.csv --set epochs", "epochs=VALUE"),
        (TRAIN + "reviews.csv --set cell=lsmt", "'lstm', 'gru', 'rnn'"),
        (TRAIN + "reviews.csv --set dropout=1.5", "below 1"),
        (TRAIN + "reviews.csv --recipe tutorial", "for the task lm"),
        ("train classify --train reviews.csv --out run", "classification"),
        ("train lm --train empty.txt --out run", "empty.txt has no text"),
        ("evaluate . reviews.csv", "holds no model"),
        ("predict {lm} reviews.csv", "`score` or `generate`"),
        ("score {classification} --text a", "not a language model"),
        ("score {lm}", "either DATA or --text"),
        ("score {lm} --text a --device tpu", "not available"),
        ("train lm --train reviews.csv --out run --model {lm} --set hidden_size=5", "cannot be changed"),
        ("predict {classification} reviews.csv --output reviews.csv", "is the input"),
        ("score {lm} --text a --output no/such.csv", "Cannot write"),
        (TRAIN + "reviews.csv --set task_format=tagging", "follows from the task"),
        (TRAIN + "reviews.csv --set seed=1e30", "a whole number"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_nothing(run_command, trained, tmp_path, arguments, message):
    (tmp_path / "empty.csv").touch()
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "odd.csv").write_text("text,label\nfine,good\nso so,meh\n")
    status, output = run_command(*arguments.format(lm=trained("lm"), classification=trained("classification")).split())
    assert status.startswith("Error: ") and message in status and "\n" not in status
    assert output == ""
    assert not (tmp_path / "run").exists()


def test_score_in_pipeline_prints_only_results_and_imports_only_what_it_needs(trained, tmp_path):
    """Standard output is closed after the first line, as `head -1` does."""
    (input_path := tmp_path / "a.txt").write_text("the soup\n" * 20_000)
    arguments = [sys.executable, "-X", "importtime", "-m", "hf_gpt1_lstm", "score", trained("lm"), "-", "--json"]
    with (
        input_path.open() as stdin,
        (tmp_path / "stderr").open("w") as stderr,
        subprocess.Popen(arguments, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr) as process,
    ):
        assert json.loads(process.stdout.readline())["tokens"] == 2
    lines = (tmp_path / "stderr").read_text().splitlines()
    assert process.returncode == 1 and all(line.startswith("import time:") for line in lines)
    slow_modules = {"datasets", "evaluate", "matplotlib", "openpyxl", "scipy", "torch._dynamo.utils"}
    assert not {line.split("|")[-1].strip() for line in lines} & slow_modules


def test_command_tunes_allocator(run_command, trained, monkeypatch):
    model = trained("lm")
    monkeypatch.setattr(api, "tune_allocator", tune_allocator := Mock())
    load_api.cache_clear()
    run_command("score", model, "--text", "the soup")
    tune_allocator.assert_called_once()
