"""Similarity: a pair that the model reads in both orders, and a class or a graded score for it."""

from collections.abc import Hashable

from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.splits import normalize_key
from hf_gpt1_lstm.tasks.classification import Classification


class Similarity(Classification):
    name = "similarity"
    usage = 'print(hf_gpt1_lstm.predict(name, [("One sentence.", "Another sentence.")]))'
    inputs = (
        FieldSpec("sentence1", aliases=("#1 String", "question1", "text1", "sentence_a")),
        FieldSpec("sentence2", aliases=("#2 String", "question2", "text2", "sentence_b")),
    )
    label = FieldSpec("label", "label", aliases=("score", "Quality", "is_duplicate", "similarity_score", "labels"))
    allows_scores = True
    pass_count = 2

    def get_split_key(self, inputs: tuple) -> Hashable:
        return frozenset(normalize_key(inputs))

    def adjust_max_length(self, max_length: int) -> int:
        """With an odd `max_length`, the tokenizer truncates two long texts to equal lengths, so it is symmetric."""
        return max_length - 1 + max_length % 2
