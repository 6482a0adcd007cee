"""The measurement behind the table in docs/generation.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from scripts.experiments.repetition import measure_repetition


def test_repeated_4_grams_are_counted_in_the_continuation(trained, tmp_path):
    (path := tmp_path / "corpus.txt").write_text("the soup was great\n" * 70)
    results = measure_repetition(trained("lm"), path, prompts=2, prompt_tokens=6, new_tokens=20)
    assert results["corpus"] == {"repeated": round(100 * (1 - 4 / 13), 1), "non_words": 0}  # 16 words
    assert results["phrase penalty of 2"]["repeated"] < results["greedy"]["repeated"]
