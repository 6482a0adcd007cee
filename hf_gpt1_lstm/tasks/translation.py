"""Translation, by the attention seq2seq. Its base classes also serve summarization."""

import logging
import math
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import regex
import torch
from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.batching.collators import collate_input_ids
from hf_gpt1_lstm.batching.micro_batches import get_max_batch_tokens, get_micro_batch_tokens
from hf_gpt1_lstm.batching.samplers import BatchSampler, LengthGroupedBatchSampler
from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.readers.rows import Rows, report_truncation
from hf_gpt1_lstm.data.sentences import join_sentences, split_long_sentence, split_sentences
from hf_gpt1_lstm.data.sources import DataSource, expand_references, list_texts, read_pairs, read_sources
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference import decoding
from hf_gpt1_lstm.inference.decoding import Hypothesis, InferenceConfig
from hf_gpt1_lstm.loading.embeddings import initialize_output_bias
from hf_gpt1_lstm.loading.model_source import CELLS, ModelSource
from hf_gpt1_lstm.loading.pretrained import DataFormat, get_data_format
from hf_gpt1_lstm.models.configuration_seq2seq import AttentionSeq2SeqConfig
from hf_gpt1_lstm.models.modeling_decoder import SUPPRESSED_TOKEN_BIAS
from hf_gpt1_lstm.models.pointer import Source
from hf_gpt1_lstm.models.source_spans import label_spans
from hf_gpt1_lstm.plots.attention import create_plot_paths, draw_alignment
from hf_gpt1_lstm.tasks.base import DataSplits, EncodedDataset, Metrics, Record, RunConfig, Task, add_alignments
from hf_gpt1_lstm.tokenization import copying
from hf_gpt1_lstm.tokenization.encoding import encode_texts
from hf_gpt1_lstm.training_config import TrainingConfig

logger = logging.getLogger(__name__)

MAX_INFERENCE_SOURCE_LENGTH = 2048  # in tokens, unless a training source was longer
MAX_SMALL_CORPUS_TOKENS = 50_000  # on the target side; a larger corpus gets a wider model
MAX_PARAGRAPH_FRACTION = 0.2  # of the training sources; with more, the model translates paragraphs whole
MIN_SPLIT_WORDS = 32  # a sentence is split only if it has more words, and more than any training source has tokens
MAX_REWRITTEN_FRACTION = 0.05  # of the training pairs; see `_has_verbatim_literals`

type Dataset = EncodedDataset[Rows, Rows]  # with the fields `source_ids` and `target_ids`


class TextToTextTask(Task[Rows, TokenizersBackend, PreTrainedModel]):
    """Reading and evaluating rows of a source and its references, for any architecture."""

    writes_text = True
    usage = 'print(hf_gpt1_lstm.predict(name, ["A text."])[0]["prediction"])'
    source = FieldSpec("source")
    target = FieldSpec("target", "cells")

    @abstractmethod
    def compare_texts(self, predictions: list[str], references: list[list[str]]) -> Metrics: ...

    def load_examples(self, source: DataSource, split: str, saved: DataFormat, settings: TrainingConfig | None) -> Rows:
        # A run that began without `deduplicate_validation` also joined lists, and must resume on the same data.
        parse_lists = settings is None or settings.deduplicate_validation
        return read_pairs(source, (self.source, self.target), saved.get("columns"), split, parse_lists=parse_lists)

    def load_inputs(self, source: DataSource, config: PreTrainedConfig) -> Rows:
        return read_sources(source, self.source, get_data_format(config).get("columns"))

    def list_inputs(self, rows: Rows) -> list[str]:
        return [" ".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in rows.values["source"]]

    def list_texts(self, rows: Rows) -> list[str]:
        return list_texts(rows)

    def compute_metrics(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, inference: InferenceConfig
    ) -> Metrics:
        records = self.compute_predictions(model, tokenizer, rows, inference)
        return self.compare_texts([record["prediction"] for record in records], rows.values["references"])


class Seq2SeqTask(TextToTextTask):
    """Training and decoding with the attention seq2seq."""

    auto_class = AutoModelForSeq2SeqLM
    default_model = "lstm"
    architectures = dict.fromkeys(CELLS, AttentionSeq2SeqConfig)
    config_class = AttentionSeq2SeqConfig
    max_source_length = 256  # in tokens; the default of the setting `max_length`
    max_target_length: int | None = None  # by default, as for the source
    truncates_sources = False  # if false, training skips a long source and prediction reads it whole

    def supports_model(self, config: PreTrainedConfig, class_name: str) -> bool:
        return isinstance(config, AttentionSeq2SeqConfig) and (config.task_format or "translation") == self.name

    def get_defaults(self, model_source: ModelSource) -> dict[str, Any]:
        defaults: dict[str, Any] = {"optimizer": "muon", "batch_size": 192, "adam_beta2": 0.98, "weight_decay": 0.1}
        defaults |= {"warmup_share": 0.03, "decay_start": 0.3, "label_smoothing": 0.1}
        if model_source.pretrained_config is not None:
            return defaults | {"epochs": 5, "learning_rate": 1e-3}
        return defaults | {"epochs": 17, "min_steps": 300, "learning_rate": 5e-3, "vocabulary": "bpe", "copying": True}

    def derive_generation_options(self, model_source: ModelSource, targets: list[list[int]]) -> dict[str, Any]:
        """The fields of the generation config, which may depend on the training `targets`."""
        return {"num_beams": 5, "length_penalty": 0.5, "min_new_tokens": 1}

    def build_tokenizer(self, run_config: RunConfig, examples: Rows) -> TokenizersBackend:
        return _build_tokenizer(run_config, self.list_texts(examples))

    def derive_copying_fields(
        self, run_config: RunConfig, tokenizer: TokenizersBackend, rows: Rows | None
    ) -> dict[str, Any]:
        """The config fields of a new model's pointer. `rows` is None if there are no training pairs."""
        if not _has_new_pointer(run_config) or not copying.has_byte_fallback(tokenizer):
            return {}
        return {"token_texts": copying.serialize_token_texts(tokenizer)}

    def derive_data_format(self, rows: Rows) -> DataFormat:
        """The task's own entries of `config.data_format`."""
        return {}

    def encode_dataset(self, run_config: RunConfig, splits: DataSplits[Rows], tokenizer: TokenizersBackend) -> Dataset:
        model_source, settings, token_ids = (
            run_config.model_source,
            run_config.settings,
            decoding.add_end_token(tokenizer),
        )
        # Continued training never lowers a limit, except in a resumed run that began without this rule.
        saved = get_data_format(model_source.pretrained_config if settings.deduplicate_validation else None)
        tokenizer.model_max_length = settings.max_length or max(self.max_source_length, saved.get("longest_source", 0))
        train, valid = (self.encode_pairs(rows, tokenizer) for rows in (expand_references(splits.train), splits.valid))
        sources, targets = train.values["source_ids"], train.values["target_ids"]
        source_count, target_count = (sum(map(len, side)) for side in (sources, targets))
        for side, token_count in ((sources, source_count), (targets, target_count)):
            unknown_count = sum(ids.count(tokenizer.unk_token_id) for ids in side)
            model_source.require_known_text(train.name, unknown_count, token_count - len(train))

        data_format = DataFormat(
            columns=train.columns,
            longest_source=max(saved.get("longest_source", 0), *map(len, sources)),
            length_ratio=max(saved.get("length_ratio", 0), target_count / source_count),
        )
        overrides = self.derive_copying_fields(run_config, tokenizer, train) | run_config.config_fields | token_ids
        overrides |= {"task_format": self.name, "data_format": data_format | self.derive_data_format(train)}
        config = model_source.build_config(tokenizer, _get_default_model_size(target_count), overrides)
        summary = {"training rows": len(train), "validation rows": len(valid)}
        summary |= {"target tokens": target_count, "vocabulary entries": len(tokenizer)}
        fingerprint_data = sources, targets, valid.values["source_ids"], valid.values["target"]
        return EncodedDataset(train, valid, tokenizer, config, fingerprint_data, summary)

    def encode_pairs(self, rows: Rows, tokenizer: TokenizersBackend) -> Rows:
        """The rows that fit, with their ids. No target is truncated, which would teach the model to stop early."""
        sources = self.encode_sources(rows, tokenizer)
        targets = _encode_with_end_token(tokenizer, rows.values["target"])
        max_source, max_target = tokenizer.model_max_length, self.max_target_length or tokenizer.model_max_length
        fits = np.less_equal(list(map(len, sources)), max_source) & np.less_equal(list(map(len, targets)), max_target)
        limits = f"{max_source} source or {max_target} target tokens"
        if not fits.any():
            raise InputError(f"Every row of {rows.name} has more than {limits}. Split the texts or raise max_length.")
        rows.warn_affected(~fits, f"were skipped, since they have more than {limits} (see max_length)")
        encoded = replace(rows, values=rows.values | {"source_ids": sources, "target_ids": targets})
        return encoded.select(np.flatnonzero(fits).tolist())

    def encode_sources(self, rows: Rows, tokenizer: TokenizersBackend) -> list[list[int]]:
        sources, max_length = _encode_with_end_token(tokenizer, rows.values["source"]), tokenizer.model_max_length
        if not self.truncates_sources:
            return sources
        report_truncation(rows, (len(ids) > max_length for ids in sources), max_length)
        return [ids[: min(len(ids), max_length) - 1] + ids[-1:] for ids in sources]

    def build_model(self, run_config: RunConfig, dataset: Dataset) -> PreTrainedModel:
        model, model_source = super().build_model(run_config, dataset), run_config.model_source
        targets, bias = dataset.train.values["target_ids"], model.lm_head.bias
        self._update_generation_config(model_source, model, dataset.tokenizer, targets)
        # Without smoothing, source-only tokens are suppressed, so the shared vocabulary adds no cost to the softmax.
        is_untrained = bias < SUPPRESSED_TOKEN_BIAS / 2
        is_untrained[model_source.pretrained_vocab_size :] = True
        initialize_output_bias(bias, torch.from_numpy(np.concatenate(targets)).bincount().double(), is_untrained)
        return model

    def build_from_texts(self, run_config: RunConfig, texts: list[str]) -> tuple[PreTrainedModel, TokenizersBackend]:
        model_source = run_config.model_source
        tokenizer = _build_tokenizer(run_config, texts)
        fields = run_config.config_fields | decoding.add_end_token(tokenizer) | {"task_format": self.name}
        fields = self.derive_copying_fields(run_config, tokenizer, None) | fields
        tokenizer.model_max_length = run_config.settings.max_length or self.max_source_length
        size = _get_default_model_size(sum(map(len, encode_texts(tokenizer, texts))) // 2)
        model = model_source.build_model(self.auto_class, model_source.build_config(tokenizer, size, fields))
        self._update_generation_config(model_source, model, tokenizer, [])
        return model, tokenizer

    def _update_generation_config(
        self, model_source: ModelSource, model: PreTrainedModel, tokenizer: TokenizersBackend, targets: list[list[int]]
    ) -> None:
        saved_length = decoding.load_saved_generation_config(model_source, self.name).max_length or 0
        max_length = max(saved_length, 1 + (self.max_target_length or tokenizer.model_max_length))
        model.generation_config.update(**self.derive_generation_options(model_source, targets), max_length=max_length)

    def build_batch_sampler(self, run_config: RunConfig, dataset: Dataset, model: PreTrainedModel) -> BatchSampler:
        settings = run_config.settings
        sources, targets = dataset.train.values["source_ids"], dataset.train.values["target_ids"]
        max_tokens = get_micro_batch_tokens(settings, scale=8)  # a token takes far less memory than in GPT-1
        return LengthGroupedBatchSampler(sources, targets, settings.batch_size, max_tokens, settings.seed)

    def build_validator(self, run_config: RunConfig, dataset: Dataset, model: PreTrainedModel) -> Callable[[], Metrics]:
        sources, references = dataset.valid.values["source_ids"], dataset.valid.values["references"]
        search = partial(self._search, model, dataset.tokenizer, sources, InferenceConfig(beams=1))
        return lambda: self.compare_texts([best.text for best, *_ in search()], references)

    def compute_predictions(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, inference: InferenceConfig
    ) -> list[Record]:
        paths = [] if inference.plots is None else create_plot_paths(inference.plots, len(rows), inference.plot_format)
        sources, results = self.search_rows(model, tokenizer, rows, inference)
        is_incomplete = (not best.is_complete for best, *_ in results)
        rows.warn_affected(is_incomplete, "gave an output that was truncated at the length limit")
        records = [decoding.build_prediction_record(hypotheses, inference) for hypotheses in results]
        if inference.alignment or paths:
            alignments = list(map(partial(_build_alignment, tokenizer), sources, results, strict=True))

            def draw_plot(index: int, fonts: list[str]) -> None:
                draw_alignment(paths[index], **alignments[index], fonts=fonts)

            add_alignments(records, alignments, inference, paths, draw_plot)
        return records

    def search_rows(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, inference: InferenceConfig
    ) -> tuple[list[list[int]], list[list[Hypothesis]]]:
        """Each row's source ids and hypotheses."""
        sources = self.encode_sources(rows, tokenizer)
        return sources, self._search(model, tokenizer, sources, inference)

    def _search(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, sources: list[list[int]], inference: InferenceConfig
    ) -> list[list[Hypothesis]]:
        """Each source's hypotheses, in order. A blank source, which is the end token alone, gives a blank."""
        # `generate` keeps every step's scores for an n-best list.
        max_tokens = get_max_batch_tokens(model.device) * (1 if inference.n_best > 1 else 2)
        length_ratio = get_data_format(model.config).get("length_ratio") or 1.0
        length_ratio = max(length_ratio, 0.5 * model.config.copying)  # the whole source may be copied

        def search_batch(batch: list[list[int]]) -> list[list[Hypothesis]]:
            limits = [self.max_target_length or math.ceil(2 * length_ratio * len(ids)) + 16 for ids in batch]
            return decoding.decode(model, tokenizer, collate_input_ids(batch), inference, limits)

        return decoding.decode_by_length(model, search_batch, sources, inference, blank_length=1, max_tokens=max_tokens)


class Translation(Seq2SeqTask):
    name = "translation"
    metric_for_best_model = "bleu"
    pipeline_tag = "translation"
    pipeline_name = "text-translation"
    source = FieldSpec("source", aliases=("src", "source_text", "input"), is_line=True)
    target = FieldSpec("target", "cells", aliases=("tgt", "trg", "target_text", "reference", "output"))

    def compare_texts(self, predictions: list[str], references: list[list[str]]) -> Metrics:
        from hf_gpt1_lstm.metrics import compute_metric, generation

        return compute_metric(generation.TranslationQuality, predictions, references)

    def derive_copying_fields(
        self, run_config: RunConfig, tokenizer: TokenizersBackend, rows: Rows | None
    ) -> dict[str, Any]:
        saved_config = run_config.model_source.pretrained_config
        saved_texts: str = getattr(saved_config, "token_texts", "")
        if not (_has_new_pointer(run_config) or saved_texts):
            return {}
        if saved_config is None and rows is not None and not _has_verbatim_literals(rows):
            logger.warning("Most targets rewrite their source's numbers or symbols, so copying them is not enforced.")
            return {}
        fields = super().derive_copying_fields(run_config, tokenizer, rows) | {"keeps_literals": True}
        saved_words = getattr(saved_config, "known_words", "")
        # If the words of a pretrained model are not listed, no word is certain to be unseen.
        if rows is not None and copying.has_byte_fallback(tokenizer) and (saved_config is None or saved_words):
            min_count = run_config.settings.min_count
            fields["known_words"] = copying.serialize_known_words(rows.values["source"], saved_words, min_count)
        return fields

    def derive_data_format(self, rows: Rows) -> DataFormat:
        paragraph_count = sum(len(split_sentences(text)) > 1 for text in rows.values["source"])
        return {"splits_sentences": paragraph_count <= MAX_PARAGRAPH_FRACTION * len(rows)}

    def search_rows(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, inference: InferenceConfig
    ) -> tuple[list[list[int]], list[list[Hypothesis]]]:
        """The sentences of all rows are translated separately, and each row's are joined."""
        data_format, paragraphs = get_data_format(model.config), [[text] for text in rows.values["source"]]
        longest_source = data_format.get("longest_source") or 0
        if data_format.get("splits_sentences", model.config.copying):
            paragraphs = _split_paragraphs(rows, max(longest_source or self.max_source_length, MIN_SPLIT_WORDS))
        texts = list(chain.from_iterable(paragraphs))
        slices = [slice(*bounds) for bounds in pairwise(accumulate(map(len, paragraphs), initial=0))]
        sources = _encode_with_end_token(tokenizer, texts)

        # A text without letters is returned as it is, also by a vocabulary that cannot encode it.
        is_verbatim = [model.config.keeps_literals and not any(map(str.isalpha, text)) for text in texts]
        inputs = [ids[-1:] if is_skipped else ids for ids, is_skipped in zip(sources, is_verbatim, strict=True)]
        _check_source_lengths(rows, [inputs[indices] for indices in slices], longest_source, model.config)
        results = self._search(model, tokenizer, inputs, inference)
        for index, (text, ids) in enumerate(zip(texts, sources, strict=True)):
            if is_verbatim[index] and text.strip():
                results[index] = [Hypothesis(text.strip(), ids, True, 0.0, torch.eye(len(ids)))]

        def join_row(indices: slice) -> list[Hypothesis]:
            join_texts, lengths = partial(join_sentences, texts[indices]), list(map(len, sources[indices]))
            return decoding.concatenate_hypotheses(results[indices], lengths, join_texts, inference.n_best)

        return [list(chain.from_iterable(sources[indices])) for indices in slices], list(map(join_row, slices))


def _has_new_pointer(run_config: RunConfig) -> bool:
    return run_config.model_source.pretrained_config is None and run_config.config_fields.get("copying", False)


def _build_tokenizer(run_config: RunConfig, texts: list[str]) -> TokenizersBackend:
    model_source = run_config.model_source
    tokenizer = model_source.build_tokenizer(texts, run_config.settings)
    if _has_new_pointer(run_config) and model_source.resumed_tokenizer is None and copying.has_byte_fallback(tokenizer):
        copying.add_script_boundary_spaces(tokenizer)
    return tokenizer


def _has_verbatim_literals(rows: Rows) -> bool:
    """False if the task is to rewrite numbers or symbols, as in spelling out numbers or reformatting dates.

    Then most sources that have digits or no letters differ from their targets in those, and they are not rare.
    """
    is_rewritten = []
    for source, target in zip(rows.values["source"], rows.values["target"], strict=True):
        if not any(map(str.isalpha, source)):
            is_rewritten.append(source.split() != target.split())
        elif numbers := regex.findall(r"\d{3,}", source):  # a shorter number may be spelled out
            digits = regex.sub(r"\D", "", target)
            is_rewritten.append(not all(number in digits for number in numbers))
    return sum(is_rewritten) <= max(len(is_rewritten) / 2, MAX_REWRITTEN_FRACTION * len(rows))


def _split_paragraphs(rows: Rows, max_words: int) -> list[list[str]]:
    sentences = list(map(split_sentences, rows.values["source"]))
    paragraphs = [[part for text in row for part in split_long_sentence(text, max_words)] for row in sentences]
    is_cut = (len(parts) > len(row) for parts, row in zip(paragraphs, sentences, strict=True))
    rows.warn_affected(is_cut, f"have a sentence of more than {max_words} words, which was translated in parts")
    return paragraphs


def _get_default_model_size(target_count: int) -> dict[str, int]:
    return dict.fromkeys(("embedding_size", "hidden_size"), 128 if target_count <= MAX_SMALL_CORPUS_TOKENS else 256)


def _encode_with_end_token(tokenizer: TokenizersBackend, texts: Sequence[str]) -> list[list[int]]:
    return [[*ids, tokenizer.eos_token_id] for ids in encode_texts(tokenizer, texts)]


def _check_source_lengths(
    rows: Rows, paragraphs: list[list[list[int]]], max_trained_length: int, config: PreTrainedConfig
) -> None:
    limit = max(MAX_INFERENCE_SOURCE_LENGTH, max_trained_length)
    for index, sentences in enumerate(paragraphs):
        if (length := max(map(len, sentences))) > limit:
            problem = f"{rows.format_location(index)} has {length} tokens, but the limit is {limit}."
            raise InputError(f"{problem} Put each sentence on a line of its own.")

    def is_too_long(ids: list[int]) -> bool:
        """A literal takes one position of the encoder."""
        if len(ids) <= max_trained_length:
            return False
        source_ids = torch.tensor([ids])
        source = Source(source_ids, *label_spans(config.token_texts, config.known_words, source_ids))
        return int(source.is_visible.sum()) > max_trained_length

    if max_trained_length:
        problem = f"are longer than any source in training ({max_trained_length} tokens), so the output may omit parts"
        rows.warn_affected((any(map(is_too_long, sentences)) for sentences in paragraphs), problem)


def _build_alignment(tokenizer: TokenizersBackend, source: list[int], hypotheses: list[Hypothesis]) -> dict[str, list]:
    if (best := hypotheses[0]).attention is None:
        return {"source": [], "target": [], "weights": []}
    weights = best.attention[:, : len(source)].double().round(decimals=6).tolist()
    source_tokens, target_tokens = (decoding.decode_tokens(tokenizer, ids) for ids in (source, best.ids))
    return {"source": source_tokens, "target": target_tokens, "weights": weights}
