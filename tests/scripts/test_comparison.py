"""scripts/compare, on synthetic files and tiny models."""

import csv
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tiny

from hf_gpt1_lstm.data.readers.rows import Rows

sys.path.insert(0, str(Path(__file__).parents[2]))

from scripts.experiments import baselines, comparison, splits, stages
from scripts.experiments.registry import EXPERIMENTS

SMALL = {"max_steps": 2, "embedding_size": 8, "hidden_size": 8, "precision": "fp32"}


def save_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def save_reviews(directory, seed=0):
    directory.mkdir(exist_ok=True)
    save_csv(directory / "waimai_10k.csv", [["text", "label"], *(row.values() for row in tiny.reviews(60, seed))])
    return str(directory)


def test_few_shot_and_holdout_splits_follow_their_rules(tmp_path):
    header, rows = ["text", "label"], [[f'line\n"{index}", end', "abb"[index % 3]] for index in range(11)]
    path = save_csv(tmp_path / "all.csv", [header, *rows])
    few_shot = splits.select_few_shot_rows({"train": [path], "test": [path]}, tmp_path, rows_per_class=3)
    assert read_csv(few_shot["train"][0]) == [header, *rows[:5], rows[6]] and few_shot["test"] == [path]
    holdout = splits.hold_out_rows({"rows": [path]}, tmp_path)
    assert read_csv(holdout["test"][0]) == [header, rows[4], rows[9]]
    assert read_csv(holdout["train"][0]) == [header, *rows[:4], *rows[5:9], rows[10]]


def test_comparison_averages_seeds_and_reuses_results(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(EXPERIMENTS, "waimai", replace(EXPERIMENTS["waimai"], settings=SMALL))
    data, out = save_reviews(tmp_path / "data"), tmp_path / "out"

    def run(*words, data=data):
        comparison.main(["waimai", "--data", data, "--out", str(out), *words])
        header, _, row = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
        return dict(zip(header, row, strict=True))

    table = run("--seeds", "1", "2")
    first, second = (json.loads(path.read_text())["metrics"]["accuracy"] for path in sorted(out.glob("*/result.json")))
    assert list(table) == ["Data", "Metric", "Linear", "From scratch"]
    assert table["Linear"].startswith("1.000 (")
    assert table["From scratch"].startswith(f"{(first + second) / 2:.3f} (") and "2 runs" in table["From scratch"]

    monkeypatch.setattr(stages, "train", None)
    monkeypatch.setitem(baselines.BASELINES, "Linear", lambda _, train, test: ["neither"] * len(test))
    assert run("--seeds", "1", "2") == table
    assert run("--trained", f"waimai={out / 'waimai_seed=2_lstm' / 'model'}")["From scratch"][:5] == f"{second:.3f}"
    assert run("--models", data=save_reviews(tmp_path / "other", seed=1))["Linear"].startswith("0.000 (")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["banking7"], "Did you mean 'banking77'"),
        (["waimai", "mrpc"], "MRPC/train.tsv is not in"),
        (["waimai", "--trained", "mrpc=model"], "NAME is one of waimai"),
        (["waimai", "--trained", "waimai=missing"], "finished run"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(words, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        comparison.main([*words, "--data", save_reviews(tmp_path), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_linear_baseline_learns_label_lists_and_scores():
    texts, labels = ["red", "blue", "red blue", "nothing"], [["r"], ["b"], ["r", "b"], []]
    train, test = Rows("", {"text": texts * 5, "label": labels * 5}), Rows("", {"text": texts, "label": [["r"]] * 4})
    predictions = baselines.predict_with_linear_model(EXPERIMENTS["nlupp-banking"], train, test)
    assert list(map(set, predictions)) == list(map(set, labels))
    assert baselines.score_predictions(EXPERIMENTS["nlupp-banking"], predictions, test) == 2 * 2 / (4 + 4)

    second_texts = ["aa bb cc", "aa bb xx", "aa yy xx", "zz yy xx"]
    pairs = Rows("", {"sentence1": ["aa bb cc"] * 4, "sentence2": second_texts, "label": ["3", "2", "1", "0"]})
    predictions = baselines.predict_with_linear_model(EXPERIMENTS["sts-b"], pairs, pairs)
    assert baselines.score_predictions(EXPERIMENTS["sts-b"], predictions, pairs) > 0.95
