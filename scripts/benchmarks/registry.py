"""Every row by name, with the minutes that it takes on two cores at the default sizes."""

from collections.abc import Callable
from functools import partial

from .context import STORIES, BenchmarkContext
from .harness import Row
from .rows import gpt1_inference, limits, lstm, rescoring, translation
from .rows.gpt1_training import build_fine_tuning_case, build_pretraining_case

ROWS: dict[str, tuple[float, Callable[[BenchmarkContext], Row]]] = {
    "limits": (0.3, limits.limits),
    "story-cloze": (
        2.2,
        partial(
            build_fine_tuning_case,
            name="Story Cloze",
            task="multiple-choice",
            file=STORIES,
            targets=(10, 3),
            label_base=1,
        ),
    ),
    # With 32 pairs in both orders, the four sides would not fit in 24 GB together.
    "mrpc": (
        2.3,
        partial(
            build_fine_tuning_case, name="MRPC", task="similarity", file="glue/MRPC/train.tsv", targets=(6, 2), size=16
        ),
    ),
    "sst-2": (
        1.5,
        partial(
            build_fine_tuning_case,
            name="SST-2",
            task="classification",
            file="glue/SST-2/train.tsv",
            targets=(6, 2),
            rounds_per_repeat=6,
        ),
    ),
    "pretraining": (1.2, build_pretraining_case),
    "generate-1": (1.4, partial(gpt1_inference.build_generation_case, size=1)),
    "generate-16": (1.7, partial(gpt1_inference.build_generation_case, size=16)),
    "score": (1.6, gpt1_inference.sentences),
    "n-best": (0.6, gpt1_inference.build_n_best_case),
    "rescore": (1.5, partial(rescoring.build_rescoring_case, use_context=False)),
    "rescore-context": (1.5, partial(rescoring.build_rescoring_case, use_context=True)),
    "zero-shot": (1.0, gpt1_inference.build_zero_shot_case),
    "lstm-200": (0.5, partial(lstm.updates, shape="2 × 200", steps=12)),
    "lstm-650": (0.5, partial(lstm.updates, shape="2 × 650", steps=3)),
    "lstm-1024": (0.5, partial(lstm.updates, shape="1 × 1024", steps=3)),
    "ptb": (4.6, lstm.build_perplexity_case),
    "translation": (4.3, translation.build_bleu_case),
    "beam-search": (0.7, translation.build_beam_search_case),
}
