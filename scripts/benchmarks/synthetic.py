"""Synthetic text: rows for every task, and stand-ins for the benchmark's data and model."""

import csv
import random
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import hf_gpt1_lstm

from .context import NBEST_LISTS, STORIES, BenchmarkContext

WORDS = ["".join(parts) for parts in product("bdklmnpst", "aeiou", "bdklmnpst", "aeiou")]
ZIPF = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def text(rng: random.Random, words: int) -> str:
    """From half to one and a half times so many words."""
    return " ".join(rng.choices(WORDS, cum_weights=ZIPF, k=rng.randint(max(1, words // 2), words * 3 // 2)))


def generate_task_row(task: str, number: int, words: int) -> dict[str, Any]:
    rng, label = random.Random(number), number % 2
    first, second, third = text(rng, words), text(rng, min(words, 8)), text(rng, min(words, 8))
    rows: dict[str, dict[str, Any]] = {
        "lm": {"text": first},
        "classification": {"text": first, "label": label},
        "entailment": {"premise": first, "hypothesis": second, "label": label},
        "similarity": {"sentence1": first, "sentence2": second, "label": label},
        "multiple-choice": {"context": first, "choices": [second, third], "label": label},
        "tagging": {"tokens": first.split(), "tags": ["B-X" if word < "d" else "O" for word in first.split()]},
        "translation": {"source": first, "target": first.upper()},
        "summarization": {"source": first, "target": " ".join(first.split()[:4])},
        "captioning": {"image": f"{number}.png", "caption": first},
    }
    return rows[task]


def build_tiny_context(directory: Path, **options: Any) -> BenchmarkContext:
    """A few rows in the layout of each data set, and a GPT-1 of random weights."""
    rng, data = random.Random(0), directory / "data"
    story = [*(f"InputSentence{n}" for n in (1, 2, 3, 4)), "RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2"]
    tables = {STORIES: ["AnswerRightEnding", *story], "glue/SST-2/train.tsv": ["label", "sentence"]}
    tables |= {"glue/MRPC/train.tsv": ["Quality", "#1 String", "#2 String"]}
    plain = [f"ptb/ptb.{part}.txt" for part in ("train", "valid", "test")]
    plain += [f"multi30k/{part}.{language}" for part in ("train", "val") for language in ("de", "en")]
    for name in [*tables, *plain]:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        with (data / name).open("w", newline="") as file:
            rows: list[Any] = [[text(rng, 8)] for _ in range(120 if "train" in name else 20)]
            if header := tables.get(name):
                rows = [header, *([1 + n % 2, *(text(rng, 6) for _ in header[1:])] for n in range(60))]
            csv.writer(file, delimiter="," if name.endswith("csv") else "\t").writerows(rows)
    for rank in range(1, 4):
        (lists := data / NBEST_LISTS / f"{rank}best_recog").mkdir(parents=True)
        (lists / "text").write_text("".join(f"{index} {text(rng, 6).upper()}\n" for index in range(8)))
        (lists / "score").write_text("".join(f"{index} {-rank}\n" for index in range(8)))
    shape: dict[str, Any] = {"n_layer": 2, "n_head": 2, "n_embd": 64, "n_positions": 128, "initializer_range": 0.2}
    model = hf_gpt1_lstm.train("lm", data / plain[0], directory / "model", model="gpt1", max_steps=1, **shape).out
    short: dict[str, Any] = {
        "ptb": {"max_steps": 2},
        "translation": {"max_steps": 2},
        "joey_minutes": 0.02,
        "repeats": 2,
    }
    return BenchmarkContext(data, directory, directory / "kept", str(model), tiny=True, **options | short)
