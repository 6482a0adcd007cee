"""Every layout of the same n-best lists reads equally, and bad input names its row."""

import gzip
import random
import tracemalloc

import pandas as pd
import pytest
from datasets import Dataset

from hf_gpt1_lstm import InputError
from hf_gpt1_lstm.data.nbest import open_nbest_lists
from hf_gpt1_lstm.data.sources import DataSource

LISTS = {"b-7": [("A CAT", -1.5), ("A CAP", -2.0), ("", -9.25)], "007": [("IT'S NA", -0.5)]}
REFERENCES = {"007": "IT IS NA", "b-7": "A CAP"}
ROWS = [
    {"id": key, "text": text, "score": score, "reference": REFERENCES[key]}
    for key, hypotheses in LISTS.items()
    for text, score in hypotheses
]
EXPECTED = [(key, hypotheses, REFERENCES[key]) for key, hypotheses in LISTS.items()]


def read_lists(data, for_tuning=False, **options):
    with open_nbest_lists(DataSource(data, **options), for_tuning) as lists:
        return [(u.id, [(h.text, pytest.approx(h.score)) for h in u.hypotheses], u.reference) for u in lists]


def append_line(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, "at") as stream:
        stream.write(f"{line}\n")


@pytest.fixture
def espnet(tmp_path):
    """Two jobs of a decoding run, which also leaves the merged best hypotheses in its root."""
    for job, (key, hypotheses) in enumerate(LISTS.items(), 9):
        for rank, (text, score) in enumerate(hypotheses, 1):
            directory = tmp_path / f"decode/logdir/output.{job}/{rank}best_recog"
            append_line(directory / "text", f"{key} {text}")
            append_line(directory / "score.gz", f"{key} tensor({score}, device='cuda:0')")
        append_line(tmp_path / "decode/text", f"{key} {hypotheses[0][0]}")
    (tmp_path / "refs, new").write_text("".join(f"{key}\t{text}\r\n" for key, text in REFERENCES.items()))
    return f"{tmp_path}/decode,{tmp_path}/refs, new"


def test_espnet_layout(espnet):
    assert read_lists(espnet) == EXPECTED
    assert read_lists(espnet.partition(",")[0]) == [(key, hypotheses, None) for key, hypotheses, _ in EXPECTED]


@pytest.mark.parametrize("inverse_scale", [1, 10, 12, 17])
@pytest.mark.parametrize("names", [("text", "ac_cost", "lm_cost"), ("words_text", "acwt", "lmwt.withlm")])
def test_kaldi_layout_infers_acoustic_scale_from_order(tmp_path, inverse_scale, names):
    rng, expected = random.Random(0), []
    for key in "spk-1", "spk-2":
        totals = sorted(rng.uniform(50, 52) for _ in range(30))
        for rank, total in enumerate(totals, 1):
            graph_cost = rng.uniform(20, 30)
            for name, value in zip(names, (f"W{rank}", (total - graph_cost) * inverse_scale, graph_cost), strict=True):
                append_line(tmp_path / "archives.1" / name, f"{key}-{rank} {value} ")
        expected.append((key, [(f"W{rank}", -total) for rank, total in enumerate(totals, 1)], None))
    assert read_lists(tmp_path) == expected


def test_tables_and_python_collections(tmp_path):
    frame = pd.DataFrame(ROWS)
    frame.to_csv(tmp_path / "a.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.drop(columns="reference").to_csv(tmp_path / "a.tsv", index=False, sep="\t")
    frame[["id", "reference"]].to_csv(tmp_path / "refs.csv", index=False)
    paths = [f"{tmp_path}/a.{suffix}" for suffix in ("csv", "jsonl", "xlsx", f"tsv,{tmp_path}/refs.csv")]
    unordered = [ROWS[2], ROWS[3], ROWS[1] | {"reference": None}, ROWS[0] | {"reference": ""}]
    tuples = [tuple(row.values()) for row in ROWS]
    for data in (*paths, ROWS, iter(ROWS), frame, Dataset.from_list(ROWS), unordered, tuples):
        assert read_lists(data) == EXPECTED
    assert read_lists(frame.rename(columns={"score": "am"}), columns={"score": "am"}) == EXPECTED
    assert read_lists([row[:3] for row in tuples]) == read_lists(tmp_path / "a.tsv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"score": None}, "item 5: this hypothesis of utterance 'c' has no score"),
        ({"score": float("nan")}, "item 5: .* has no score"),
        ({"score": "high"}, "item 5: .* 'high', which is not a finite number"),
        ({"score": "-1,250"}, "item 5: the score's comma may mark decimals or thousands"),
        ({"reference": ""}, "item 5: utterance 'c' has no reference"),
        ({"id": " "}, "item 5: the id is blank"),
        ({"id": "007"}, "item 5: the reference of utterance '007' differs from that in the list, item 4"),
    ],
)
def test_invalid_row_is_named(row, message):
    with pytest.raises(InputError, match=message):
        read_lists([*ROWS, {"id": "c", "text": "X", "score": 0, "reference": "X"} | row])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ({"text": "007 X"}, "2best_recog/text, line 2: this hypothesis of utterance '007' has no score"),
        ({"score.gz": "007 -3"}, "score.gz, line 2: .* '007' has a score but no text"),
        ({"text": "c X", "score.gz": "c -3"}, "text, line 2: utterance 'c' has no reference"),
        ({"text": "b-7 X"}, "line 2: hypothesis 2 of utterance 'b-7' is also in .*line 1"),
        ({"../3best_recog/score": "b-7"}, "score, line 1: .* has no score"),
        ({"../4best_recog/text": "b-7 X"}, "4best_recog has no file 'score'"),
    ],
)
def test_invalid_espnet_line_is_named(espnet, tmp_path, lines, message):
    for name, line in lines.items():
        append_line(tmp_path / "decode/logdir/output.9/2best_recog" / name, line)
    with pytest.raises(InputError, match=message):
        read_lists(espnet)


def test_incomplete_data_is_rejected(tmp_path):
    with pytest.raises(InputError, match="has no references"):
        read_lists([("a", "X", 0)], for_tuning=True)
    with pytest.raises(InputError, match="has no hypotheses"):
        read_lists([])
    append_line(tmp_path / "text", "a-1 X\na-2 Y")
    with pytest.raises(InputError, match="neither ESPnet's"):
        read_lists(tmp_path)
    append_line(tmp_path / "ac_cost", "a-1 5\na-2 6")
    append_line(tmp_path / "lm_cost", "a-1 5")
    with pytest.raises(InputError, match=r"text, line 2: .* has no LM cost"):
        read_lists(tmp_path)


def test_rows_are_not_held_in_memory():
    rows = ((index % 500, f"{index} " * (1 if index < 1000 else 1000), 0.0) for index in range(2000))  # 5 MB
    tracemalloc.start()
    try:
        with open_nbest_lists(DataSource(rows)) as lists:
            assert sum(len(utterance.hypotheses) for utterance in lists) == 2000
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_kaldi_word_ids_are_rejected(tmp_path):
    for name, lines in ("text", "a-1\na-2 12 7"), ("ac_cost", "a-1 5\na-2 6"), ("lm_cost", "a-1 5\na-2 6"):
        append_line(tmp_path / name, lines)
    with pytest.raises(InputError, match=r"text, line 2: .*int2sym"):
        read_lists(tmp_path)
    append_line(tmp_path / "words_text", "a-1\na-2 ROOM 7")
    assert read_lists(tmp_path) == [("a", [("", -5.5), ("ROOM 7", -6.6)], None)]
