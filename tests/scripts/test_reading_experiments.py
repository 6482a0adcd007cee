"""The reading studies of scripts/reproduce, on synthetic files."""

import sys
from pathlib import Path

import pytest

from hf_gpt1_lstm import score

sys.path.insert(0, str(Path(__file__).parents[2]))

from scripts.experiments import reading_studies


def test_syntaxgym_item_needs_both_numbers_correct(trained, tmp_path):
    conditions = ["match_sing", "mismatch_sing", "match_plural", "mismatch_plural"]
    lines = ["suite,item,condition,region,text"]
    for item, verbs in enumerate(["was the was the", "was the the was"]):
        for condition, verb in zip(conditions, verbs.split(), strict=True):
            lines += [f"number_prep,{item},{condition},5,the soup", f"number_prep,{item},{condition},6,{verb}"]
    (path := tmp_path / "regions.csv").write_text("\n".join(lines))
    assert reading_studies.measure_syntaxgym(trained("lm"), {"test": path}) == {"number_prep": 0.5}


def test_reading_times_are_joined_by_item_and_zone(trained, tmp_path):
    spans = score(trained("lm"), None, ["the soup was the zebra"], per="word")[0].spans
    rows = [f"{span.text}\t{zone}\t1\t{200 + 3 * span.surprisal}" for zone, span in enumerate(spans)]
    splits = {"test": tmp_path / "all.tok", "reading_times": tmp_path / "times.tsv"}
    for path, lines in zip(splits.values(), (rows, sorted(rows)), strict=True):
        path.write_text("\n".join(["word\tzone\titem\tmeanItemRT", *lines]))
    metrics = reading_studies.measure_natural_stories(trained("lm"), splits)
    assert (metrics["pearson"], metrics["words"]) == (pytest.approx(1), 4)
