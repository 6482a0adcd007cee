"""transformers' task guides from `create_checkpoint`, with the package and as remote code."""

import importlib.util
import json
import os
import subprocess
import sys
from functools import cache

import pytest
import task_guides
import tiny_images
from mock_hub import hub  # noqa: F401
from PIL import Image
from task_guides import COLORS, REVIEWS, get_caption, run_guide
from tiny_images import feature_cache  # noqa: F401

import hf_gpt1_lstm as ours

TEXTS = [f"{row['text']} {row['mood']}" for row in REVIEWS]
WORDS = {"vocabulary": "word", "min_count": 1}
DECODER = {"embedding_size": 16, "hidden_size": 24, "attention_size": 8, "dropout": 0}
SIZES = {"gpt1": {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 24, "initializer_range": 0.1}}
SIZES["gpt1"] |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
SIZES["lstm"] = {"embedding_size": 16, "hidden_size": 24, "dropout": 0, "weight_dropout": 0, "initializer_range": 1}

# A guide's task, its training steps, and what its last step gives once the model has learned the data.
GUIDES = {
    "causal_lm": ("lm", 20, "the film was"),
    "text_classification": ("classification", 30, ["bad", "good"]),
    "multiple_choice": ("multiple-choice", 10, 1),
    "token_classification": ("tagging", 30, ["B-good"]),
    "translation": ("translation", 25, ["good", 1.0]),
    "summarization": ("summarization", 40, ["good", 1.0]),
    "captioning": ("captioning", 30, ["a blue square again", 1.0]),
}
HEAD_GUIDES = ["text_classification", "multiple_choice", "token_classification"]
# A source is a new model, a checkpoint of a language model ("init gpt1"), or that language model itself ("lm gpt1").
GUIDE_CASES = [(guide, "init gpt1" if guide == "summarization" else "lstm") for guide in GUIDES]
CASES = [*GUIDE_CASES, ("text_classification", "init gpt1")]
REMOTE_CASES = GUIDE_CASES + [(guide, "lm gpt1") for guide in HEAD_GUIDES]
if importlib.util.find_spec("peft"):
    GUIDES["lora"] = "classification", 40, ["bad", "good"]
    REMOTE_CASES += [("lora", "lm gpt1")]


def list_examples(task):
    if task in ("translation", "summarization"):
        return [{"source": row["text"], "target": row["mood"]} for row in REVIEWS]
    if task == "captioning":
        return [{"image": Image.new("RGB", (40, 32), COLORS[color]), "caption": get_caption(color)} for color in COLORS]
    return [{"text": row["text"], "label": row["mood"]} for row in REVIEWS] if task == "classification" else TEXTS


@pytest.fixture(scope="module")
def get_checkpoint(tmp_path_factory):
    @cache
    def create(task, source):
        out, family = tmp_path_factory.mktemp("checkpoint"), source.split()[-1]
        if source.startswith("lm "):
            return create("lm", family)
        if source.startswith("init "):
            return ours.create_checkpoint(task, out, create("lm", family))
        settings = DECODER if task in ("translation", "summarization", "captioning") else SIZES[family]
        if task == "captioning":
            family, settings = (
                tiny_images.save_backbone(tmp_path_factory.mktemp("backbone")),
                DECODER | {"feature_dropout": 0},
            )
        return ours.create_checkpoint(task, out, family, list_examples(task), **WORDS | settings)

    return create


@pytest.mark.parametrize(("guide", "source"), CASES)
def test_guide_learns_its_task(guide, source, get_checkpoint, tmp_path):
    task, steps, expected = GUIDES[guide]
    assert run_guide(guide, get_checkpoint(task, source), tmp_path, steps) == expected


@pytest.mark.usefixtures("hub")
def test_guide_starts_from_a_pushed_checkpoint(get_checkpoint, tmp_path):
    task, steps, expected = GUIDES["multiple_choice"]
    ours.push(get_checkpoint(task, "init gpt1"), "ada/start")
    assert run_guide("multiple_choice", "ada/start", tmp_path, steps) == expected


def test_guides_run_as_remote_code(get_checkpoint, tmp_path):
    cases = [
        [guide, str(get_checkpoint(GUIDES[guide][0], source)), str(tmp_path / f"{guide} {source}"), GUIDES[guide][1]]
        for guide, source in REMOTE_CASES
    ]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, task_guides.__file__, json.dumps(cases)]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr[-3000:]
    assert json.loads(process.stdout.splitlines()[-1]) == [GUIDES[guide][2] for guide, _ in REMOTE_CASES]

    # The commands read these heads' inputs as the language model's tokenizer laid them out in training.
    def predict(guide, row):
        return ours.predict(tmp_path / f"{guide} lm gpt1", [row])[0]["prediction"]

    assert predict("text_classification", "the book was great") == "good"
    assert predict("multiple_choice", ("the song", ["was very dull", "was great"])) == 1
    assert predict("token_classification", ["the", "soup", "was", "lovely"]) == ["O", "O", "O", "B-good"]
