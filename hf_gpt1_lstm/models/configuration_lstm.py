"""The recurrent language model's config."""

from typing import Any

from huggingface_hub.dataclasses import strict

from .configuration_utils import HeadsConfig, require_choice, require_dropout, require_non_negative, require_positive

# `PairMatcher` returns its hidden units, the similarities of the learned embeddings, and the n-gram overlap.
LEARNED_COLUMN_COUNT, OVERLAP_COLUMN_COUNT = 2, 72


@strict
class LSTMConfig(HeadsConfig):
    """The fields of `HeadsConfig`, and:

    Args:
        cell: "lstm", "gru", or "rnn" for the plain tanh cell.
        dropout: on the embeddings, between layers and on the output.
        locked_dropout: use one mask at every step of a row (Gal and Ghahramani 2016), not a new one.
        embedding_dropout: the probability that a word is dropped from the vocabulary for one batch.
        weight_dropout: dropout on the hidden-to-hidden weights (Merity et al. 2018).
        classifier_dropout: dropout on the state that a task head reads.
        initializer_range: embeddings start from U(-range, range).
        bidirectional: a task head reads the encoder of word_encoder.py, which is no language model.
            `embedding_dropout` then drops a word's n-grams.
        ngram_count: the size of that encoder's n-gram table, which is built from the training data.
        rare_ngram_count: training also drops an n-gram that occurs in n texts with probability `this / (this + n)`.
        matches_pairs, matcher_size: that encoder reads the texts of a pair apart, and compares them.
        adversarial_epsilon: it also trains on embeddings that are perturbed by this fraction of their norm.
    """

    model_type = "lstm"
    is_recurrent = True

    vocab_size: int = 10000
    embedding_size: int = 256
    hidden_size: int = 768
    num_hidden_layers: int = 1
    cell: str = "lstm"
    dropout: float | int = 0.4
    locked_dropout: bool = False
    embedding_dropout: float | int = 0.0
    weight_dropout: float | int = 0.4
    classifier_dropout: float | int = 0.1
    initializer_range: float | int = 0.08
    bidirectional: bool = False
    ngram_count: int = 1
    rare_ngram_count: float | int = 0.0
    matches_pairs: bool = False
    matcher_size: int = 128
    adversarial_epsilon: float | int = 0.0

    def __post_init__(self, **kwargs: Any) -> None:
        self.read_twice = self.read_twice and not self.bidirectional
        super().__post_init__(**kwargs)

    @property
    def word_state_size(self) -> int:
        """Of the bidirectional encoder: both directions' states, and the embedding."""
        return 2 * self.hidden_size + self.embedding_size

    @property
    def output_size(self) -> int:
        """A tied softmax needs states of the embeddings' size."""
        if self.bidirectional:
            pair_size = self.matcher_size + LEARNED_COLUMN_COUNT + OVERLAP_COLUMN_COUNT
            return pair_size if self.matches_pairs else self.word_state_size
        return self.embedding_size if self.tie_word_embeddings else self.hidden_size

    @property
    def prefix(self) -> str | None:
        """The text-generation pipeline prepends this to a prompt: in training, every text follows a newline."""
        return "\n" if self.task_format is None else None

    def validate_shape(self) -> None:
        require_positive(self, "vocab_size", "embedding_size", "hidden_size", "num_hidden_layers", "initializer_range")
        require_dropout(self, "dropout", "embedding_dropout", "weight_dropout", "classifier_dropout")
        require_choice(self, "cell", ("lstm", "gru", "rnn"))
        require_positive(self, "ngram_count", "matcher_size")
        require_dropout(self, "adversarial_epsilon")
        require_non_negative(self, "rare_ngram_count")
        if (self.matches_pairs or self.adversarial_epsilon) and not self.bidirectional:
            raise ValueError("matches_pairs and adversarial_epsilon need bidirectional=True.")

    def validate_auxiliary_loss(self) -> None:
        if self.bidirectional and self.lm_coef:
            raise ValueError(
                f"lm_coef is {self.lm_coef}, but must be 0 with bidirectional=True: that model reads the next word."
            )
