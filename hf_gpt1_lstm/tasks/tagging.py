"""Tagging: `start sentence extract`, and a tag for each word."""

import logging
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, filterfalse, pairwise

import numpy as np
import torch
from transformers import AutoModelForTokenClassification, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.batching.collators import EncodedExamples
from hf_gpt1_lstm.data import labels, tag_scheme
from hf_gpt1_lstm.data.cells import parse_label
from hf_gpt1_lstm.data.readers.conll import read_sentences
from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.data.splits import normalize_key
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.decoding import InferenceConfig
from hf_gpt1_lstm.inference.forward_passes import compute_logits
from hf_gpt1_lstm.inference.scoring import get_separator
from hf_gpt1_lstm.loading.embeddings import add_task_tokens
from hf_gpt1_lstm.loading.pretrained import DataFormat, get_data_format, get_max_input_length
from hf_gpt1_lstm.models.modeling_utils import IGNORE_INDEX
from hf_gpt1_lstm.tasks.base import (
    Calibrator,
    DataSplits,
    EncodedDataset,
    FineTuningTask,
    Metrics,
    Record,
    Report,
    RunConfig,
)
from hf_gpt1_lstm.tasks.classification import build_label_maps, get_class_names, get_trained_names
from hf_gpt1_lstm.tokenization.encoding import batch_by_length, encode_with_offsets
from hf_gpt1_lstm.tokenization.gpt1 import mark_capitals
from hf_gpt1_lstm.tokenization.templates import get_template
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.messages import format_count, format_values

logger = logging.getLogger(__name__)

OUTSIDE_BIAS_SHIFTS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2)  # calibration tries each; a tie goes to the smaller

type Dataset = EncodedDataset[EncodedExamples, Rows]


class Tagging(FineTuningTask):
    name = "tagging"
    auto_class = AutoModelForTokenClassification
    pipeline_tag = "token-classification"
    usage = 'print(hf_gpt1_lstm.predict(name, [["Words", "to", "tag"]]))'
    specific_settings = ("mark_capitals",)
    input_type = "words"
    # The paper has no recipe for tagging. A new head on every token needs more, and larger, updates.
    pretrained_gpt1_defaults = {"epochs": 2, "batch_size": 16, "learning_rate": 1e-4, "warmup_share": 0.05}
    pretrained_gpt1_defaults |= {"mark_capitals": True, "min_steps": 200}

    def load_examples(self, source: DataSource, split: str, saved: DataFormat, settings: TrainingConfig | None) -> Rows:
        return read_sentences(source.data, source.get_options(split, saved.get("columns")), with_tags=True)

    def load_inputs(self, source: DataSource, config: PreTrainedConfig) -> Rows:
        options = source.get_options("test", get_data_format(config).get("columns"))
        return read_sentences(source.data, options, with_tags=False, known_tags=_get_tag_names(config))

    def list_inputs(self, rows: Rows) -> list[tuple]:
        return list(map(tuple, rows.values["tokens"]))

    def get_split_key(self, inputs: tuple) -> Hashable:
        return normalize_key("".join(inputs))

    def list_classes(self, run_config: RunConfig, rows: Rows) -> list[list[str]]:
        return rows.values["tags"]

    def list_texts(self, rows: Rows) -> list[str]:
        return [join_sentence(words)[0] for words in rows.values["tokens"]]

    def _infer_tag_names(self, run_config: RunConfig, rows: Rows, is_literal: bool) -> tuple[list[str], bool]:
        """The model's tags, and whether they begin with those of the pretrained head."""
        tags = rows.label_names or _list_distinct_tags(rows)
        head_config = run_config.model_source.get_head_config(self.auto_class, self.name)
        trained: Sequence[str] = ()
        if head_config is not None and run_config.settings.encoding_version > 1:
            trained = get_trained_names(head_config, tags) or ()
        # Disjoint tag sets, such as entities and parts of speech, are different tasks.
        known, new = labels.extend_labels(trained if labels.match_labels(tags, trained) else None, tags, is_literal)
        names = [*known, *new]
        if not 2 <= len(names) <= labels.MAX_CLASSES:
            raise InputError(
                f"{rows.name} has {format_count(len(names), 'distinct tags')} ({format_values(names, 3)}), but "
                f"training takes 2 to {labels.MAX_CLASSES:,}. "
                f"Check that {labels.format_column('tags')} names the right column."
            )
        if not is_literal and not rows.label_names:
            _check_new_tags(rows, new, known)
        return names, bool(known)

    def encode_dataset(self, run_config: RunConfig, splits: DataSplits[Rows], tokenizer: TokenizersBackend) -> Dataset:
        train, valid, is_legacy = splits.train, splits.valid, run_config.settings.encoding_version == 1
        is_literal = is_legacy or run_config.config_fields.get("problem_type") == labels.SINGLE_LABEL
        names, keeps_head = self._infer_tag_names(run_config, splits.unsplit, is_literal)
        for rows in (splits.unsplit, train):
            _normalize_tags(rows, names)
        if not is_legacy:
            _match_reference_tags(valid, names, is_literal)
        has_spans = tag_scheme.has_span_tags(names)
        constraints = tag_scheme.infer_constraints(splits.unsplit.values["tags"]) if has_spans else {}
        data_format = {"columns": train.columns, **constraints}
        config = self.build_config(run_config, self.list_texts(train), tokenizer, {"data_format": data_format})
        if run_config.settings.mark_capitals:
            mark_capitals(tokenizer)
        if config.read_twice and hasattr(config, "n_positions"):
            tokenizer.model_max_length = min(tokenizer.model_max_length, config.n_positions // 2)

        sentences = list(encode_sentences(tokenizer, train.values["tokens"], tokenizer.model_max_length))
        gap_tags: Sequence[int] = ()
        if has_spans and not is_legacy:
            names += _find_missing_inside_tags(names, sentences, train.values["tags"])
            gap_tags = tag_scheme.get_gap_tags(names) if "O" in names else ()
        config.update(label_maps := build_label_maps(names))
        continuation_tags, label_ids = tag_scheme.get_continuation_tags(names), []
        for sentence, tags in zip(sentences, train.values["tags"], strict=True):
            label_ids += sentence.align_labels(
                [label_maps["label2id"][tag] for tag in tags], continuation_tags, gap_tags
            )
        examples = replace(_build_examples(sentences, tokenizer, config), labels=label_ids)
        summary = {"training sentences": len(train), "validation sentences": 0 if valid is train else len(valid)}
        fingerprint_data = examples.rows, label_ids, valid.values
        return EncodedDataset(examples, valid, tokenizer, config, fingerprint_data, summary, keeps_head)

    def build_from_texts(self, run_config: RunConfig, texts: list[str]) -> tuple[PreTrainedModel, TokenizersBackend]:
        model, tokenizer = super().build_from_texts(run_config, texts)
        if run_config.settings.mark_capitals:
            mark_capitals(tokenizer)
            add_task_tokens(model, tokenizer)
        return model, tokenizer

    def get_metric_for_best_model(self, config: PreTrainedConfig, settings: TrainingConfig) -> str:
        return "f1" if tag_scheme.has_span_tags(_get_tag_names(config)) else "accuracy"

    def build_validator(self, run_config: RunConfig, dataset: Dataset, model: PreTrainedModel) -> Callable[[], Metrics]:
        return lambda: _compare_tags(model, _score_words(model, dataset.tokenizer, dataset.valid), dataset.valid)

    def build_calibrator(
        self, run_config: RunConfig, dataset: Dataset, model: PreTrainedModel, is_held_out: bool
    ) -> Calibrator:
        names, rows = _get_tag_names(dataset.config), dataset.valid
        if tag_scheme.has_span_tags(names) and "O" in names:
            return partial(_calibrate_outside_bias, dataset)
        return lambda model: _build_report(model, _score_words(model, dataset.tokenizer, rows), rows)

    def compute_metrics(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, inference: InferenceConfig
    ) -> Report:
        _match_reference_tags(rows, _get_tag_names(model.config), model.config.problem_type == labels.SINGLE_LABEL)
        return _build_report(model, _score_words(model, tokenizer, rows, inference.batch_size), rows)

    def compute_predictions(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, inference: InferenceConfig
    ) -> list[Record]:
        predictions = _decode_tags(model, _score_words(model, tokenizer, rows, inference.batch_size))
        sentences = rows.values["tokens"]
        return [{"prediction": tags, "tokens": words} for tags, words in zip(predictions, sentences, strict=True)]


# The tag set


def _get_tag_names(config: PreTrainedConfig) -> tuple[str, ...]:
    return get_class_names(config) or ()


def _list_distinct_tags(rows: Rows) -> list[str]:
    return sorted(set(chain.from_iterable(rows.values["tags"])))


def _check_new_tags(rows: Rows, new: Sequence[str], known: Sequence[str]) -> None:
    """Apply the rules for class names. Among span tags, every tag must be one, and each type has one spelling."""
    labels.check_missing_values(rows, "tags", new, known)
    labels.check_single_labels(rows, "tags", new, known)
    labels.check_spellings(rows, "tags", new, known)
    names = [*known, *new]
    span_tags = list(filter(tag_scheme.SPAN_TAG.fullmatch, names))
    if tag_scheme.has_span_tags(span_tags) and len(span_tags) > len(names) / 2:
        for tag in filterfalse(tag_scheme.SPAN_TAG.fullmatch, new):
            labels.reject_label(
                rows, "tags", tag, f"which is no span tag like {format_values(span_tags, 3)}. Correct it."
            )
        labels.check_spellings(rows, "tags", new, known, get_name=lambda tag: tag[2:])


def _normalize_tags(rows: Rows, names: Sequence[str]) -> None:
    """Replace each tag that spells one of `names` by that name."""
    spellings = {parse_label(name) or name: name for name in names}  # a model may call 1.0 what is read as 1
    spellings |= labels.match_labels(_list_distinct_tags(rows), names)
    rows.values["tags"] = [[spellings.get(tag, tag) for tag in tags] for tags in rows.values["tags"]]


def _match_reference_tags(rows: Rows, names: Sequence[str], is_literal: bool) -> None:
    """A tag that the model lacks counts as a prediction error. Over 1% of such tags raise `InputError`."""
    _normalize_tags(rows, names)
    tags = [(index, tag) for index, sentence in enumerate(rows.values["tags"]) for tag in sentence]
    known = {*names}
    if unseen := [(index, tag) for index, tag in tags if tag not in known]:
        location = rows.format_location(unseen[0][0])
        problem = f"The sentence at {location} has the tag {unseen[0][1]!r}, which the model lacks."
        if len(unseen) > len(tags) / 100:
            remedy = f"Correct the file, or {labels.format_column('tags')}."
            raise InputError(f"{problem} Its tags are {format_values(names)}. {remedy}")
        if not is_literal:
            _check_new_tags(rows, sorted({tag for _, tag in unseen}), names)
        logger.warning("%s %s will count as tagged wrongly.", problem, format_count(len(unseen), "such words"))


def _find_missing_inside_tags(
    names: list[str], sentences: list[EncodedSentence], tag_lists: list[list[str]]
) -> list[str]:
    """In BIO, the I-X that `names` lacks for the later tokens of a word tagged B-X. A pipeline would split the word."""
    if any(name[0] not in "BIO" for name in names):
        return []
    words = (word for sentence in sentences for word in sentence.words)
    pairs = zip(words, chain.from_iterable(tag_lists), strict=True)
    return sorted({f"I{tag[1:]}" for tokens, tag in pairs if len(tokens) > 1 and tag.startswith("B-")} - {*names})


# Inference


def _score_words(
    model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, batch_size: int | None = None
) -> list[np.ndarray]:
    """For each sentence, log-probabilities of shape (words, tags)."""
    continuation_tags = tag_scheme.get_continuation_tags(_get_tag_names(model.config))
    sentences = list(encode_sentences(tokenizer, rows.values["tokens"], get_max_input_length(model, tokenizer)))
    logits = iter(compute_logits(model, _build_examples(sentences, tokenizer, model.config), batch_size))
    offset = len(get_template(tokenizer, 1)[0])

    def score_sentence(sentence: EncodedSentence) -> np.ndarray:
        chunks = [next(logits)[offset : offset + chunk.stop - chunk.start] for chunk in sentence.chunks]
        return sentence.pool_logprobs(torch.cat(chunks).log_softmax(dim=-1).numpy(), continuation_tags)

    empty = np.zeros((0, len(continuation_tags)))
    return [score_sentence(sentence) if sentence.words else empty for sentence in sentences]


def _decode_tags(model: PreTrainedModel, scores: list[np.ndarray]) -> list[list[str]]:
    names, saved = _get_tag_names(model.config), get_data_format(model.config)
    decode = partial(tag_scheme.decode_valid_tags, names=names, must_end=saved.get("spans_end_with_e", False))
    tag_ids = (decode(row) if saved.get("spans_begin_with_b") and len(row) else row.argmax(axis=1) for row in scores)
    return [[names[index] for index in ids] for ids in tag_ids]


def _compare_tags(model: PreTrainedModel, scores: list[np.ndarray], rows: Rows) -> Metrics:
    from hf_gpt1_lstm.metrics import classification, compute_metric

    has_spans = tag_scheme.has_span_tags(_get_tag_names(model.config))
    return compute_metric(
        classification.TaggingMetrics, _decode_tags(model, scores), rows.values["tags"], has_spans=has_spans
    )


def _build_report(model: PreTrainedModel, scores: list[np.ndarray], rows: Rows) -> Report:
    from hf_gpt1_lstm.metrics.reports import build_tagging_report

    has_spans = tag_scheme.has_span_tags(_get_tag_names(model.config))
    return build_tagging_report(_decode_tags(model, scores), rows.values["tags"], has_spans)


def _calibrate_outside_bias(dataset: Dataset, model: PreTrainedModel) -> Report:
    """Lower the bias of O by the shift that gives the best validation F1.

    The most probable tag does not maximize F1: a span should be predicted once its probability exceeds half of the
    F1 (Lipton et al. 2014). In the bias, the shift also applies to pipelines and exports.
    """
    rows, names = dataset.valid, _get_tag_names(model.config)
    scores, is_outside = _score_words(model, dataset.tokenizer, rows), np.array(names) == "O"
    metrics = {
        shift: _compare_tags(model, [row - shift * is_outside for row in scores], rows) for shift in OUTSIDE_BIAS_SHIFTS
    }
    best_shift = max(metrics, key=lambda shift: metrics[shift]["f1"])
    model.get_parameter("score.bias").data[names.index("O")] -= best_shift
    return _build_report(model, [row - best_shift * is_outside for row in scores], rows)


# Aligning words with tokens


@dataclass(frozen=True)
class EncodedSentence:
    """A sentence that exceeds the model's length is read in chunks, each between `start` and `extract`.

    In the methods, `continuation_tags[tag]` is the tag of a word's tokens after its first.
    """

    ids: list[int]
    words: list[range]  # each word's token indices
    chunks: list[slice]

    def align_labels(
        self, tags: Sequence[int], continuation_tags: Sequence[int], gap_tags: Sequence[int]
    ) -> list[list[int]]:
        """Each chunk's labels. Every token is trained, so that a pipeline can read any of them.

        `gap_tags[tag]` is the tag of the tokens, such as a space, between the previous word and one with `tag`.
        """
        label_ids = [IGNORE_INDEX] * len(self.ids)
        for (previous, tokens), tag in zip(pairwise([range(0), *self.words]), tags, strict=True) if gap_tags else ():
            for index in range(previous.stop, tokens.start):
                label_ids[index] = gap_tags[tag]
        # In reverse, so that a token which two words share keeps the first word's tag.
        for tokens, tag in zip(self.words[::-1], tags[::-1], strict=True):
            label_ids[tokens.start : tokens.stop] = [tag] + [continuation_tags[tag]] * (len(tokens) - 1)
        return [[IGNORE_INDEX, *label_ids[chunk], IGNORE_INDEX] for chunk in self.chunks]

    def pool_logprobs(self, logprobs: np.ndarray, continuation_tags: Sequence[int]) -> np.ndarray:
        """(tokens, tags) → (words, tags): the mean over each word's tokens."""
        continuing = logprobs[:, continuation_tags]
        totals = [logprobs[word.start] + continuing[word.start + 1 : word.stop].sum(axis=0) for word in self.words]
        return np.stack(totals) / np.array([[len(word)] for word in self.words])


def join_sentence(words: list[str]) -> tuple[str, list[int]]:
    """The detokenized sentence, and each word's end offset in it."""
    spaced = [get_separator(previous, word) + word for previous, word in pairwise(["", *words])]
    return "".join(spaced), list(accumulate(map(len, spaced)))


def encode_sentences(
    tokenizer: TokenizersBackend, sentences: list[list[str]], max_length: int
) -> Iterator[EncodedSentence]:
    for batch in batch_by_length(sentences, get_length=lambda words: sum(map(len, words))):
        texts, word_ends = zip(*map(join_sentence, batch), strict=True)
        for words, ends, encoding in zip(batch, word_ends, encode_with_offsets(tokenizer, texts), strict=True):
            ids = encoding.ids or [tokenizer.unk_token_id or 0] * bool(words)
            chunks = _split_evenly(len(ids), max(1, max_length - 2))
            yield EncodedSentence(ids, _align_words(words, ends, encoding.offsets), chunks)


def _align_words(words: list[str], ends: list[int], offsets: list[tuple[int, int]]) -> list[range]:
    starts, stops = [start for start, _ in offsets], [stop for _, stop in offsets]
    ranges = []
    for word, end in zip(words, ends, strict=True):
        # A word that the tokenizer drops, such as a lone space, uses an adjacent token.
        first = min(bisect_right(stops, end - len(word)), max(len(offsets) - 1, 0))
        ranges.append(range(first, max(bisect_left(starts, end), first + 1)))
    return ranges


def _split_evenly(length: int, max_length: int) -> list[slice]:
    """The fewest chunks of up to `max_length`, of equal size, so that none has little context."""
    count = -(-length // max_length)
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]


def _build_examples(
    sentences: list[EncodedSentence], tokenizer: TokenizersBackend, config: PreTrainedConfig
) -> EncodedExamples:
    start, _, extract = get_template(tokenizer, 1)
    rows = [[[*start, *sentence.ids[chunk], *extract]] for sentence in sentences for chunk in sentence.chunks]
    return EncodedExamples(rows, None, has_options=False, pass_count=1 + config.read_twice)
