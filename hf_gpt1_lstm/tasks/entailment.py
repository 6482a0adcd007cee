"""Entailment: `start premise delimiter hypothesis extract`, and a class for the pair."""

from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.tasks.classification import Classification


class Entailment(Classification):
    name = "entailment"
    usage = 'print(hf_gpt1_lstm.predict(name, [("A premise.", "A hypothesis.")]))'
    inputs = (
        FieldSpec("premise", aliases=("sentence1", "text1", "sentence_a", "question")),
        FieldSpec("hypothesis", aliases=("sentence2", "text2", "sentence_b", "sentence")),
    )
    label = FieldSpec("label", "label", aliases=("gold_label", "labels"))
