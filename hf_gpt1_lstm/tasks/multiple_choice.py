"""Multiple choice: `start context delimiter option extract` for each option, and the index of the correct one."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from transformers import AutoModelForMultipleChoice, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.batching.collators import EncodedExamples
from hf_gpt1_lstm.data.cells import parse_label
from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.labels import get_required_labels
from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.data.splits import normalize_key
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.decoding import InferenceConfig
from hf_gpt1_lstm.loading.pretrained import DataFormat, get_data_format
from hf_gpt1_lstm.tasks.base import Metrics, Record, Report, RunConfig
from hf_gpt1_lstm.tasks.classification import LabeledTask
from hf_gpt1_lstm.tokenization.encoding import truncate_text
from hf_gpt1_lstm.tokenization.templates import encode_choices, encode_with_template
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.messages import format_argument, format_setting, format_values

MAX_OPTIONS = 256


def _number_columns(pattern: str, numbers: Sequence[int]) -> tuple[str, ...]:
    return tuple(pattern.format(number) for number in numbers)


class MultipleChoice(LabeledTask):
    name = "multiple-choice"
    auto_class = AutoModelForMultipleChoice
    pipeline_tag = pipeline_name = "multiple-choice"
    specific_settings = ("label_base",)
    splits_small_files = True  # a model memorizes its questions, so only held-out ones show whether it has learned
    usage = 'print(hf_gpt1_lstm.predict(name, [("A context.", ["One option.", "Another option."])]))'
    inputs = (
        FieldSpec(
            "context",
            aliases=(
                _number_columns("InputSentence{}", range(1, 5)),  # Story Cloze
                _number_columns("input_sentence_{}", range(1, 5)),
                ("article", "question"),  # RACE
                ("premise", "question"),  # COPA
                *("question.stem", "question_stem", "startphrase", "ctx", "goal", "question"),
            ),
        ),
        FieldSpec(
            "choices",
            "texts",
            aliases=(
                _number_columns("RandomFifthSentenceQuiz{}", (1, 2)),
                _number_columns("sentence_quiz{}", (1, 2)),
                _number_columns("ending{}", range(4)),  # SWAG
                _number_columns("choice{}", (1, 2)),
                _number_columns("sol{}", (1, 2)),  # PIQA
                *("question.choices.text", "choices.text", "options", "endings"),
            ),
        ),
    )
    label = FieldSpec("label", "label", aliases=("AnswerRightEnding", "answer_right_ending", "answerKey", "answer"))

    def load_examples(self, source: DataSource, split: str, saved: DataFormat, settings: TrainingConfig | None) -> Rows:
        """The answers become indices before the split, since a subset may not show which notation they use."""
        rows = _check_option_counts(super().load_examples(source, split, saved, settings))
        label_base = settings.label_base if settings else saved.get("label_base", 0)
        label_base = label_base if source.label_base is None else source.label_base
        rows.values["label"] = parse_answer_indices(rows, label_base, is_training=settings is not None)
        return rows

    def load_inputs(self, source: DataSource, config: PreTrainedConfig) -> Rows:
        return _check_option_counts(super().load_inputs(source, config))

    def get_split_key(self, inputs: tuple) -> Hashable:
        context, options = normalize_key(inputs)
        return context, frozenset(filter(None, options))

    def infer_label_fields(self, run_config: RunConfig, rows: Rows) -> tuple[dict[str, Any], bool]:
        keeps_head = run_config.model_source.get_head_config(self.auto_class, self.name) is not None
        return {"problem_type": None}, keeps_head  # an option is neither a class nor a score

    def encode_labels(self, rows: Rows, config: PreTrainedConfig) -> list[int]:
        return rows.values["label"]

    def encode_inputs(
        self, rows: Rows, tokenizer: TokenizersBackend, max_length: int, is_legacy: bool = False
    ) -> tuple[EncodedExamples, list[bool]]:
        encode = _encode_options_separately if is_legacy else encode_choices
        questions, is_truncated = encode(tokenizer, rows.values["context"], rows.values["choices"], max_length)
        return EncodedExamples(questions, None, has_options=True), is_truncated

    def compare_labels(self, predictions: Sequence, references: Sequence, config: PreTrainedConfig) -> Metrics:
        from hf_gpt1_lstm.metrics import classification, compute_metric

        return compute_metric(classification.Accuracy, predictions, references)

    def build_report(self, decisions: Sequence[tuple], references: Sequence, config: PreTrainedConfig) -> Report:
        from hf_gpt1_lstm.metrics.reports import build_choice_report

        predictions, confidences = zip(*decisions, strict=True)
        return build_choice_report(predictions, references, confidences)

    def compute_predictions(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, inference: InferenceConfig
    ) -> list[Record]:
        """`prediction` counts from the `label_base` of training."""
        label_base = get_data_format(model.config).get("label_base", 0)
        logits = self.run_model(model, tokenizer, rows, inference, list)
        return [
            {
                "prediction": int(row.argmax()) + label_base,
                "choice": options[row.argmax()],
                "probabilities": row[: len(options)].softmax(0).tolist(),
            }
            for row, options in zip(logits, rows.values["choices"], strict=True)
        ]

    def build_rows_from_texts(self, texts: Sequence[str]) -> list[Any]:
        if len(texts) < 3:
            raise InputError(f"Pass {format_argument('text')} for the context, then for each of at least 2 options.")
        return [(texts[0], list(texts[1:]))]


def _check_option_counts(rows: Rows) -> Rows:
    for index, options in enumerate(rows.values["choices"]):
        count = len(options) if any(map(str.strip, options)) else 0
        if not 1 <= count <= MAX_OPTIONS:
            raise InputError(
                f"{rows.format_location(index)} has {count:,} options, but a question takes 1 to {MAX_OPTIONS}. "
                f"Check that {format_argument('columns', {'choices': 'NAME,NAME'})} names the right columns."
            )
    return rows


def _encode_options_separately(
    tokenizer: TokenizersBackend, contexts: Sequence[str], choices: Sequence[Sequence[str]], max_length: int
) -> tuple[list[list[list[int]]], list[bool]]:
    """`encode_choices` of `encoding_version=1`, which truncates each (context, option) pair on its own."""
    contexts = [truncate_text(tokenizer, text, max_length) for text in contexts]
    first = [context for context, options in zip(contexts, choices, strict=True) for _ in options]
    second = [truncate_text(tokenizer, text, max_length) for options in choices for text in options]
    ids, is_truncated = encode_with_template(tokenizer, first, second, max_length)
    spans = [slice(*bounds) for bounds in pairwise(accumulate(map(len, choices), initial=0))]
    return [ids[span] for span in spans], [any(is_truncated[span]) for span in spans]


def parse_answer_indices(rows: Rows, label_base: int, is_training: bool = True) -> list[int]:
    """Each answer's index among its row's choices, given as a number, a letter or the choice's own text."""
    format_option = format_setting if is_training else format_argument
    labels, choices = get_required_labels(rows), rows.values["choices"]
    by_index = [_parse_index(label, label_base) for label in labels]
    by_text = [
        next((i for i, option in enumerate(options) if parse_label(option) == label), None)
        for label, options in zip(labels, choices, strict=True)
    ]
    in_range = [i is not None and 0 <= i < len(options) for i, options in zip(by_index, choices, strict=True)]
    # Choices can be numbers or letters themselves, so the whole column decides how it is read.
    if None not in by_text:
        if all(in_range) and by_index != by_text:
            row = next(i for i in range(len(rows)) if by_index[i] != by_text[i])
            raise InputError(
                f"{rows.format_location(row)}: the answer {labels[row]!r} may be a choice's text or its index. "
                "Write the answers as letters (A, B, ...), or as numbers if the choices are letters."
            )
        return [i for i in by_text if i is not None]

    answers = []
    for row, (label, options) in enumerate(zip(labels, choices, strict=True)):
        answer = by_index[row] if in_range[row] else None if label.isdecimal() else by_text[row]
        if by_index[row] is None and not any(by_text) and label in (rows.label_names or ()):
            answer = (rows.label_names or []).index(label)  # a ClassLabel such as choice1, choice2
        if answer is None or answer >= len(options) or not options[answer].strip():
            remedy = _suggest_answer_format(labels, choices, label_base, format_option)
            raise InputError(
                f"{rows.format_location(row)} has the answer {format_values([label])}, which is none of its "
                f"{len(options)} choices ({format_values(options, 5)}). {remedy}"
            )
        answers.append(answer)

    # With shuffled options, some answer has index 0, unless the file is short or counts from 1.
    counts = [len(options) for label, options in zip(labels, choices, strict=True) if label.isdecimal()]
    if label_base == 0 and "0" not in labels and counts and math.prod(1 - 1 / n for n in counts) < 1e-3:
        raise InputError(
            f"None of the {len(counts):,} numbered answers in {rows.name} is 0. If they count from 1, add "
            f"{format_option('label_base', 1)}. If the first choice is never right, write the answers as letters."
        )
    return answers


def _parse_index(label: str, label_base: int) -> int | None:
    if re.fullmatch("[0-9]{1,9}", label):
        return int(label) - label_base
    letter = re.fullmatch(r"\(?([A-Za-z])[.)]?", label)
    return ord(letter[1].upper()) - ord("A") if letter else None


def _suggest_answer_format(
    labels: list[str], choices: list[list[str]], label_base: int, format_option: Callable[[str, int], str]
) -> str:
    other_base = 0 if label_base else 1
    indices = [(_parse_index(label, other_base), len(options)) for label, options in zip(labels, choices, strict=True)]
    if any(map(str.isdecimal, labels)) and all(i is not None and 0 <= i < count for i, count in indices):
        return f"The answers seem to count from {other_base}: add {format_option('label_base', other_base)}."
    return f"Give a number counted from {label_base}, a letter (A, B, ...) or the choice's own text."
