"""The default settings of the bidirectional model, derived from the size of the data and its number of classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import regex

from hf_gpt1_lstm.tokenization.corpus_statistics import is_unsegmented
from hf_gpt1_lstm.tokenization.encoding import LETTER

WORD = regex.compile(rf"(?:{LETTER})+|\S")
MAX_SAMPLE_TEXTS = 2000
MAX_TRAINING_WORDS = 2_000_000  # over all epochs, unless one epoch has more: a few minutes on two cores
MAX_ADVERSARIAL_EPSILON = 0.2
PAIR_CROSSOVER_ROWS = 1500  # below this, the linear fit to the overlap outweighs the network

MAX_CLASS_NAME_ROWS_PER_CLASS = 100  # with more, a class's name adds nothing to its rows

type InputType = Literal["text", "pair", "words"]  # what a label belongs to

# Only for a model from scratch. Byte pairs keep the spelling of a new word.
ARCHITECTURE = {"bidirectional": True, "num_hidden_layers": 1, "embedding_size": 128, "hidden_size": 128}
INITIALIZATION = {"vocabulary": "bpe", "initializer_range": 0.17, "dropout": 0.3, "weight_dropout": 0}
TRAINING = {"lm_coef": 0, "learning_rate": 4e-3, "adam_beta2": 0.99, "warmup_share": 0.05, "batch_size": 32}
TRAINING_BY_INPUT_TYPE: dict[InputType, dict[str, float]] = {
    "text": {"min_steps": 150, "embedding_dropout": 0.4, "classifier_dropout": 0.3, "ngram_weight": 2},
    "pair": {"epochs": 4, "min_steps": 100, "learning_rate": 2e-3, "embedding_dropout": 0.25, "classifier_dropout": 0},
    "words": {
        "epochs": 10,
        "min_steps": 1200,
        "batch_size": 16,
        "embedding_dropout": 0.1,
        "rare_ngram_count": 3,
        "classifier_dropout": 0.3,
        "adversarial_epsilon": 0.07,
    },
}


@dataclass(frozen=True)
class DataProfile:
    texts: Sequence[str]
    row_count: int
    class_count: int
    input_type: InputType
    is_multi_label: bool = False


def derive_bidirectional_defaults(profile: DataProfile, is_from_scratch: bool) -> dict[str, Any]:
    sample = profile.texts[:: 1 + len(profile.texts) // MAX_SAMPLE_TEXTS]
    architecture: dict[str, Any] = {**ARCHITECTURE, **INITIALIZATION}
    settings = TRAINING | TRAINING_BY_INPUT_TYPE[profile.input_type]
    if profile.input_type == "text":
        architecture["embedding_size"] = 128 if profile.class_count == 2 else 256
        settings |= _derive_class_settings(profile)
    elif profile.input_type == "pair":
        architecture |= {"matches_pairs": True, "hidden_size": 64}
        settings["ngram_weight"] = derive_overlap_weight(profile.row_count, profile.is_multi_label)
    elif is_unsegmented("\n".join(sample)):  # a byte pair could span two words with different tags
        architecture["vocabulary"] = "char"

    word_count = max(sum(len(WORD.findall(text)) for text in sample), 1) * len(profile.texts) / max(len(sample), 1)
    max_epochs = max(MAX_TRAINING_WORDS / max(word_count, 1), 1)
    max_steps = math.ceil(max_epochs * profile.row_count / settings["batch_size"])
    settings["epochs"] = max(round(min(settings["epochs"], max_epochs)), 1)
    settings["min_steps"] = min(settings["min_steps"], max_steps)
    return architecture | settings if is_from_scratch else settings


def derive_overlap_weight(row_count: int, is_multi_label: bool) -> float:
    """The `ngram_weight` of a pair model. Overlap measures one relation, so it cannot predict several labels."""
    return 0 if is_multi_label else round(PAIR_CROSSOVER_ROWS / max(row_count, 1), 2)


def _derive_class_settings(profile: DataProfile) -> dict[str, float]:
    """The fewer rows a class has, the more often each is repeated."""
    rows_per_class = max(profile.row_count, 1) / profile.class_count
    # With few classes, a large perturbation outweighs the weak evidence of the words, and nothing is learned.
    epsilon = min(0.045 * math.log(profile.class_count), MAX_ADVERSARIAL_EPSILON)
    settings = {"epochs": 32 / rows_per_class**0.25, "adversarial_epsilon": round(epsilon, 2)}
    if profile.is_multi_label:  # sigmoids converge more slowly than a softmax
        return settings | {"epochs": 2 * settings["epochs"]}
    class_name_rows = 2 if rows_per_class < MAX_CLASS_NAME_ROWS_PER_CLASS else 0
    return settings | {"label_smoothing": 0.1, "class_name_rows": class_name_rows}
