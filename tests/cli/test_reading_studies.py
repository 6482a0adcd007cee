"""Stimulus tables and minimal pairs, as their files are saved."""

import io
import json
from pathlib import Path

import pandas as pd
import pytest

from hf_gpt1_lstm import InputError, evaluate, score

PAIRS = [
    {"sentence_good": "the soup was great", "sentence_bad": "soup the great was", "phenomenon": "order"},
    {"sentence_good": "was was the the", "sentence_bad": "the film was dull", "phenomenon": "order"},
    {"sentence_good": "the book was poor", "sentence_bad": "the was book poor", "phenomenon": "verb"},
    {"sentence_good": "the zebra", "sentence_bad": "the okapi", "phenomenon": "tie"},
]


def test_regions_of_an_excel_file_become_a_tidy_table(run_command, trained):
    content = 'Item;Text;note\r\n007;the soup;"a ""b"""\r\n007;;\r\n007; was great;\r\n;;\r\n8;was great;\r\n'
    Path("items.csv").write_text(content, encoding="utf-8-sig", newline="")
    arguments = "score", trained("lm"), "items.csv", "--document-columns", "item", "--top-k", 1
    run_command(*arguments, "--output", "out.csv")
    table = pd.read_csv("out.csv", dtype={"Item": str})
    expected = score(trained("lm"), None, ["the soup", "", "was great", "was great"], context=["", "", "the soup", ""])
    assert table.logprob.tolist() == pytest.approx([item.logprob for item in expected], abs=1e-4)
    assert (table.Item.tolist(), table.note[0], table.top_token_1[2]) == (["007"] * 3 + ["8"], 'a "b"', "was")
    assert table.entropy.isna().tolist() == [False, True, False, False]
    for options, row_count in ([], 4), (["--per", "word"], 6):
        header, *lines = run_command(*arguments, *options)[1].splitlines()
        assert [line.count("\t") for line in lines] == [header.count("\t")] * row_count


def test_document_column_is_never_the_text(run_command, trained):
    Path("stories.tok").write_text("text\tword\n1\tthe\n1\tsoup\n")
    lines = run_command("score", trained("lm"), "stories.tok", "--document-columns", "text", "--json")[1].splitlines()
    assert [(record["input_text"], record["text"]) for record in map(json.loads, lines)] == [
        ("1", "the"),
        ("1", "soup"),
    ]


def test_minimal_pairs_have_accuracy_by_group(run_command, trained, monkeypatch):
    table, model = pd.DataFrame(PAIRS), trained("lm")
    table.rename(columns=str.title).to_csv("pairs.csv", index=False, sep=";")
    Path("blimp").mkdir()
    table.to_json("blimp/order.jsonl", orient="records", lines=True)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("blimp/order.jsonl").read_bytes())))
    reports = [evaluate(model, data, group_by="phenomenon") for data in (table, iter(PAIRS), "pairs.csv", "blimp")]
    reports.append(json.loads(run_command("evaluate", model, "-", "--group-by", "phenomenon", "--json")[1]))
    for report in reports:
        assert (report["accuracy"], report["row_count"]) == (0.5, 4)
        assert {name: group["accuracy"] for name, group in report["groups"].items()} == {
            "order": 0.5,
            "tie": 0,
            "verb": 1,
        }
    renamed = table.set_axis(["a", "b", "c"], axis=1)
    assert evaluate(model, renamed[2:3], columns={"sentence_good": "b", "sentence_bad": "a"})["accuracy"] == 0
    with pytest.raises(InputError, match="item 2: sentence_bad is blank"):
        evaluate(model, [PAIRS[0], PAIRS[1] | {"sentence_bad": " "}])
    with pytest.raises(InputError, match="no column for 'sentence_bad'"):
        evaluate(model, table.drop(columns="sentence_bad"))


def test_minimal_pairs_are_scored_after_their_context(trained):
    pair = {"sentence_good": "was great", "sentence_bad": "the soup"}
    report = evaluate(trained("lm"), [pair | {"context": text} for text in ("the soup", "")], group_by="context")
    assert {name: group["accuracy"] for name, group in report["groups"].items()} == {"": 0, "the soup": 1}


def test_perplexity_by_group_equals_that_of_its_rows(trained):
    table, model = pd.DataFrame(PAIRS).set_axis(["text", "note", "genre"], axis=1), trained("lm")
    report = evaluate(model, table, group_by="genre")
    assert report["perplexity"] == pytest.approx(evaluate(model, table)["perplexity"])
    for genre, rows in table.groupby("genre"):
        assert report["groups"][genre] == pytest.approx(evaluate(model, rows) | {"row_count": len(rows)})
