"""What a release saved must open in every later one. Never regenerate these fixtures: add new ones beside them."""

import json
from pathlib import Path

import pytest
from tiny_images import image

import hf_gpt1_lstm as ours

FIXTURES = sorted(path.parent for path in Path(__file__).with_name("fixtures").glob("*/*/expected.json"))


def flatten_values(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return [value] if items is None else [leaf for item in items for leaf in flatten_values(item)]


@pytest.mark.parametrize("directory", FIXTURES, ids=lambda directory: f"{directory.parent.name}/{directory.name}")
def test_stored_model_reproduces_stored_outputs(directory):
    stored = json.loads((directory / "expected.json").read_bytes())
    if stored["task"] == "lm":
        actual = [record.to_dict() for record in ours.score(directory, None, stored["rows"])]
    else:
        rows = [image(color) for color in stored["rows"]] if stored["task"] == "captioning" else stored["rows"]
        records = ours.predict(directory, rows, **stored["options"])
        actual = [
            {key: record[key] for key in output} for record, output in zip(records, stored["outputs"], strict=True)
        ]
    assert flatten_values(actual) == pytest.approx(flatten_values(stored["outputs"]), abs=1e-3)
