"""`--output` keeps each result with its row, and never damages another file."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import tiny_images
from ecosystem import STORED
from huggingface_hub import constants

from hf_gpt1_lstm import api, predict, score


def read_table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("verb", "task"), [("predict", "classification"), ("score", "lm")])
@pytest.mark.parametrize(
    ("data", "output", "message"),
    [
        ("inputs", "inputs/in.csv", "inside the input directory"),
        ("inputs", "inputs/new.csv", "inside the input directory"),
        ("inputs", "directory-link/new.csv", "inside the input directory"),
        ("directory-link", "inputs/../inputs/new.csv", "inside the input directory"),
        ("parent", "inputs/new.csv", "inside the input directory"),
        ("parent", "empty/new.csv", "inside the input directory"),
        ("parent", "inputs/in.csv", "inside the input directory"),
        ("inputs", "hard-link.csv", "is the input"),
        ("inputs/in.csv", "symbolic-link.csv", "is the input"),
        ("-", "inputs/in.csv", "is the input"),
    ],
)
def test_output_is_never_an_input(run_command, trained, tmp_path, monkeypatch, verb, task, data, output, message):
    (tmp_path / "inputs").mkdir()
    input_path = Path(shutil.copy("reviews.csv", "inputs/in.csv"))
    Path("hard-link.csv").hardlink_to(input_path)
    Path("symbolic-link.csv").symlink_to(input_path)
    Path("directory-link").symlink_to("inputs")
    Path("parent").mkdir()
    Path("empty").mkdir()
    Path("parent/other-link").symlink_to("../empty")
    Path("parent/link").symlink_to("../inputs")
    expected = read_tree(tmp_path)
    with input_path.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert message in run_command(verb, trained(task), data, "--output", output, "--overwrite")[0]
    assert read_tree(tmp_path) == expected


def test_redirected_output_is_never_an_input(run_command, trained, monkeypatch):
    with Path("reviews.csv").open("a") as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        assert "Standard output is the input" in run_command("score", trained("lm"), "reviews.csv")[0]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.json", "out.jsonl", "out.csv.gz"])
@pytest.mark.parametrize(("verb", "task"), [("predict", "classification"), ("score", "lm")])
def test_output_replaces_only_an_earlier_output(run_command, trained, verb, task, name):
    arguments = [verb, trained(task), "reviews.csv", "--output", name]
    Path(name).write_text("my notes,prediction,logprob\n")
    assert "add --overwrite" in run_command(*arguments)[0]
    assert Path(name).read_text().startswith("my notes")
    assert run_command(*arguments, "--overwrite") == run_command(*arguments) == (0, "")
    Path(name).write_bytes(Path(name).read_bytes() + b"a correction")
    assert "add --overwrite" in run_command(*arguments)[0]


def test_unwritable_digest_cache_only_requires_overwrite(run_command, trained, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", "reviews.csv")
    arguments = ["score", trained("lm"), "--text", "the soup", "--output", "out.csv"]
    assert run_command(*arguments) == (0, "")
    assert "add --overwrite" in run_command(*arguments)[0]


def test_overwrite_never_replaces_model_file_or_image(run_command, tmp_path):
    shutil.copytree(STORED / "captioning-resnet", "model")
    tiny_images.image("red").save("red.png")
    Path("images.csv").write_text("image\nred.png\n")
    arguments, expected = ["predict", "model", "images.csv", "--output"], read_tree(tmp_path)
    assert "is a file of the model" in run_command(*arguments, "model/config.json", "--overwrite")[0]
    assert "is a binary file" in run_command(*arguments, "red.png", "--overwrite")[0]
    assert read_tree(tmp_path) == expected
    assert run_command(*arguments, "model/captions.csv") == run_command(*arguments, "model/captions.csv") == (0, "")


def test_prediction_table_has_input_columns_and_class_probabilities(run_command, trained):
    Path("new.csv").write_text("id,text,prediction\n007,the soup was great,旧\n", encoding="utf-8")
    run_command("predict", trained("classification"), "new.csv", "--output", "out.csv")
    [row], [record] = read_table("out.csv"), predict(trained("classification"), ["the soup was great"])
    expected = {"id": "007", "text": "the soup was great", "input_prediction": "旧", "prediction": "good"}
    assert row == expected | {f"probability_{name}": str(value) for name, value in record["probabilities"].items()}


@pytest.mark.parametrize(
    ("task", "options", "expected_columns"),
    [
        ("multiple-choice", [], ["prediction", "choice", "probability_0", "probability_1"]),
        ("tagging", [], ["prediction", "tokens"]),
        ("translation", ["--n-best", 2], ["prediction", "text_1", "score_1", "text_2", "score_2"]),
    ],
)
def test_result_cells_are_scalars(run_command, trained, task, options, expected_columns):
    Path("new.jsonl").write_text(json.dumps({"id": 5} | tiny.task_rows(task)[0]))
    run_command("predict", trained(task), "new.jsonl", "--output", "out.csv", *options)
    [row] = read_table("out.csv")
    assert row["id"] == "5"
    assert not any(row[name].startswith(("[", "{")) for name in expected_columns)


def test_score_table_has_one_row_per_word(run_command, trained):
    Path("items.csv").write_text("item,context,text\na,the soup,was great\nb,,the film\n")
    run_command("score", trained("lm"), "items.csv", "--per", "word", "--output", "out.csv")
    rows = read_table("out.csv")
    assert [(row["item"], row["word"]) for row in rows] == [("a", "was"), ("a", "great"), ("b", "the"), ("b", "film")]
    [expected] = score(trained("lm"), None, ["was great"], context="the soup", per="word")
    for name in ("logprob", "surprisal", "entropy"):
        assert float(rows[1][name]) == pytest.approx(getattr(expected.spans[1], name), abs=1e-4)


def test_documents_keep_their_file_names(run_command, trained):
    Path("documents").mkdir()
    for name, word in {"a.txt": "great", "b.txt": "awful"}.items():
        Path("documents", name).write_text(f"the soup\nwas\n{word}\n")
    lines = run_command("predict", trained("classification"), "documents")[1].splitlines()
    assert [line.split("\t")[1] for line in lines] == ["a.txt", "b.txt"]
    lines = run_command("score", trained("lm"), "documents")[1].splitlines()
    assert [line.split("\t")[-1] for line in lines] == ["file"] + ["a.txt"] * 3 + ["b.txt"] * 3


def test_generate_escapes_control_characters(run_command, monkeypatch):
    monkeypatch.setattr(api, "generate", lambda *arguments, **options: "a\x1b[2J\x07\rb\n\tc")
    assert run_command("generate", "model", "a")[1] == "a\\x1b[2J\\x07\\rb\n\tc\n"


def test_each_input_line_gives_one_row_without_formulas(run_command, trained):
    lines = ["=1+1", "", "NA", "the\u2028soup\x0cwas", "@home", "-1", "the soup"]
    Path("a.txt").write_bytes("\r\n".join(lines).encode("utf-16"))

    def count_output_lines(verb, task, *options):
        return len(run_command(verb, trained(task), "a.txt", "--encoding", "utf-16", *options)[1].splitlines())

    assert count_output_lines("predict", "classification") == count_output_lines("score", "lm", "--json") == len(lines)
    assert count_output_lines("score", "lm") == 1 + len(lines)
    assert count_output_lines("score", "lm", "--output", "out.csv") == 0
    assert [row["text"] for row in read_table("out.csv")] == ["'=1+1", *lines[1:4], "'@home", *lines[5:]]
