"""Classification: `start text extract`, and a class for the text. `LabeledTask` is the base of all four formats."""

import re
import statistics
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.batching.collators import EncodedExamples
from hf_gpt1_lstm.batching.samplers import BatchSampler
from hf_gpt1_lstm.data import label_lists
from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.data.labels import (
    MULTI_LABEL,
    SINGLE_LABEL,
    LabelEncoder,
    drop_unlabeled_rows,
    infer_labels,
    match_labels,
)
from hf_gpt1_lstm.data.readers.rows import Rows, read_rows, report_truncation
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.calibration import Estimate, compute_priors, fit_calibration, initialize_calibration
from hf_gpt1_lstm.inference.decoding import InferenceConfig
from hf_gpt1_lstm.inference.forward_passes import compute_logits
from hf_gpt1_lstm.inference.layer_probe import compute_margin, fit_layer_pooler
from hf_gpt1_lstm.inference.linear_terms import add_linear_term, prepare_continued_term
from hf_gpt1_lstm.loading.bidirectional_defaults import InputType, derive_overlap_weight
from hf_gpt1_lstm.loading.gpt1_defaults import derive_gpt1_defaults
from hf_gpt1_lstm.loading.model_source import ModelSource, warn_on_unknown_text
from hf_gpt1_lstm.loading.pretrained import DataFormat, get_data_format, get_max_input_length
from hf_gpt1_lstm.models.configuration_lstm import LSTMConfig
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
from hf_gpt1_lstm.tokenization.encoding import truncate_text
from hf_gpt1_lstm.tokenization.templates import count_unknown_tokens, encode_with_template
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import select_device
from hf_gpt1_lstm.utils.messages import format_argument, format_values

MAX_LISTED_CLASSES = 100  # a record's `probabilities` has only the most probable classes
WORD_BOUNDARY = re.compile(r"[_-]|(?<=[a-z])(?=[A-Z])")  # in a class name
MAX_TEXT_TOKENS = 8192  # the default `max_length` of a single text. Training holds all of its chunks in memory.

type Dataset = EncodedDataset[EncodedExamples, EncodedExamples]


class LabeledTask(FineTuningTask):
    """A task with a label, or a list of labels, for each row."""

    inputs: tuple[FieldSpec, ...]
    label: FieldSpec

    @abstractmethod
    def infer_label_fields(self, run_config: RunConfig, rows: Rows) -> tuple[dict[str, Any], bool]:
        """The config fields that follow from the training labels, and whether the pretrained head is kept."""

    @abstractmethod
    def encode_labels(self, rows: Rows, config: PreTrainedConfig) -> Sequence[Any]: ...

    @abstractmethod
    def encode_inputs(
        self, rows: Rows, tokenizer: TokenizersBackend, max_length: int, is_legacy: bool = False
    ) -> tuple[EncodedExamples, list[bool]]:
        """The examples without labels, and whether each was truncated. `is_legacy` is `encoding_version == 1`."""

    @abstractmethod
    def compare_labels(self, predictions: Sequence, references: Sequence, config: PreTrainedConfig) -> Metrics: ...

    @abstractmethod
    def build_report(self, decisions: Sequence[tuple], references: Sequence, config: PreTrainedConfig) -> Report:
        """`compare_labels` with its details. `decisions` are from `decode_with_confidences`."""

    def decode_logits(self, logits: Tensor, config: PreTrainedConfig) -> list[Any]:
        """A batch's predictions, in the units of `encode_labels`."""
        return logits.argmax(dim=1).tolist()

    def decode_with_confidences(self, logits: Tensor, config: PreTrainedConfig) -> list[tuple]:
        """Each prediction with its probability, or for multi-label with that of each of its binary decisions."""
        confidences = logits.abs().sigmoid() if is_multi_label(config) else logits.softmax(dim=1).amax(dim=1)
        return list(zip(self.decode_logits(logits, config), confidences.tolist(), strict=True))

    def adjust_max_length(self, max_length: int) -> int:
        return max_length

    def get_metric_for_best_model(self, config: PreTrainedConfig, settings: TrainingConfig) -> str:
        """Accuracy would favor a checkpoint that never predicts a rare class."""
        names = {"regression": "pearson", MULTI_LABEL: "micro_f1"}
        names[SINGLE_LABEL] = "accuracy" if settings.validation_version == 1 else "macro_f1"
        return names.get(config.problem_type or "", "accuracy")

    def load_examples(self, source: DataSource, split: str, saved: DataFormat, settings: TrainingConfig | None) -> Rows:
        options = source.get_options(split, saved.get("columns"))
        rows = read_rows(source.data, (*self.inputs, self.label), options)
        problem_type, names = saved.get("problem_type", SINGLE_LABEL), saved.get("class_names", ())
        return drop_unlabeled_rows(label_lists.parse_label_lists(rows, problem_type, names))

    def load_inputs(self, source: DataSource, config: PreTrainedConfig) -> Rows:
        options = source.get_options("test", get_data_format(config).get("columns"), without="label")
        return read_rows(source.data, self.inputs, options)

    def list_inputs(self, rows: Rows) -> list[tuple]:
        inputs = zip(*(rows.values[field.name] for field in self.inputs), strict=True)
        return [tuple(cell if isinstance(cell, str) else tuple(cell) for cell in row) for row in inputs]

    def list_texts(self, rows: Rows) -> list[str]:
        cells = (cell for field in self.inputs for cell in rows.values[field.name])
        return [text for cell in cells for text in ([cell] if isinstance(cell, str) else cell)]

    def encode_dataset(self, run_config: RunConfig, splits: DataSplits[Rows], tokenizer: TokenizersBackend) -> Dataset:
        is_legacy = run_config.settings.encoding_version == 1
        fields, keeps_head = self.infer_label_fields(run_config, splits.unsplit)
        fields["data_format"] = DataFormat(columns=splits.train.columns, label_base=run_config.settings.label_base)
        config = self.build_config(run_config, self.list_texts(splits.train), tokenizer, fields)
        if not is_legacy:
            tokenizer.model_max_length = self.adjust_max_length(tokenizer.model_max_length)

        def encode_rows(rows: Rows) -> tuple[EncodedExamples, int]:
            labels, max_length = self.encode_labels(rows, config), tokenizer.model_max_length
            examples, is_truncated = self.encode_inputs(rows, tokenizer, max_length, is_legacy)
            return replace(examples, labels=labels), report_truncation(rows, is_truncated, max_length)

        train, train_truncated_count = encode_rows(splits.train)
        valid, valid_truncated_count = (train, 0) if splits.valid is splits.train else encode_rows(splits.valid)
        initialize_calibration(config, run_config.model_source.pretrained_config if keeps_head else None, train.labels)
        summary = {"training rows": len(train), "validation rows": 0 if valid is train else len(valid)}
        summary["truncated rows"] = train_truncated_count + valid_truncated_count
        fingerprint_data = train.rows, train.labels, valid.rows, valid.labels
        return EncodedDataset(train, valid, tokenizer, config, fingerprint_data, summary, keeps_head)

    def build_from_texts(self, run_config: RunConfig, texts: list[str]) -> tuple[Any, TokenizersBackend]:
        model, tokenizer = super().build_from_texts(run_config, texts)
        tokenizer.model_max_length = self.adjust_max_length(tokenizer.model_max_length)
        return model, tokenizer

    def build_validator(self, run_config: RunConfig, dataset: Dataset, model: PreTrainedModel) -> Callable[[], Metrics]:
        decode = partial(self.decode_logits, config=model.config)
        predict = partial(compute_logits, model, replace(dataset.valid, labels=None), None, decode)
        return lambda: self.compare_labels(predict(), dataset.valid.labels or (), model.config)

    def build_calibrator(self, run_config: RunConfig, dataset: Dataset, model: Any, is_held_out: bool) -> Calibrator:
        probe = model.pooler.probe_estimate if model.config.pool_layers and not is_held_out else None
        return partial(self.calibrate_model, run_config, dataset, is_held_out, probe)

    def calibrate_model(
        self, run_config: RunConfig, dataset: Dataset, is_held_out: bool, probe: Estimate | None, model: PreTrainedModel
    ) -> Report:
        """Fit the calibration to `dataset.valid`, store it in `model.config`, and report on the calibrated logits."""
        config, labels = model.config, dataset.valid.labels or ()
        logits = compute_logits(model, replace(dataset.valid, labels=None))
        padded = pad_sequence(logits, batch_first=True, padding_value=torch.finfo(torch.float32).min)
        estimate = None
        if config.ngram_weight and not dataset.train.has_options:
            splits = dataset.train, dataset.valid
            padded, estimate = add_linear_term(model, dataset.tokenizer, *splits, padded, is_held_out)
        if config.problem_type != "regression" and run_config.settings.validation_version > 1:
            train_labels = torch.tensor(dataset.train.labels)
            priors = None if dataset.train.has_options else compute_priors(train_labels, padded.shape[1])
            if probe:  # on new rows, the model loses about as much of its margin as the probe does
                estimate = probe[0] * compute_margin(padded, torch.tensor(labels)), probe[1]
            sample = estimate or (padded, torch.tensor(labels))
            calibration = fit_calibration(*sample, priors, is_held_out or estimate is not None)
            calibration.update_config(config)
            padded = calibration.apply(padded)
        return self.build_report(self.decode_with_confidences(padded, config), labels, config)

    def compute_metrics(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, inference: InferenceConfig
    ) -> Report:
        labels = self.encode_labels(rows, model.config)
        decode = partial(self.decode_with_confidences, config=model.config)
        return self.build_report(self.run_model(model, tokenizer, rows, inference, decode), labels, model.config)

    def run_model[Result](
        self,
        model: PreTrainedModel,
        tokenizer: TokenizersBackend,
        rows: Rows,
        inference: InferenceConfig,
        reduce: Callable[[Tensor], Iterable[Result]],
    ) -> list[Result]:
        """Encode `rows` and run `model`. `reduce` maps a batch's logits to one result for each row."""
        max_length = get_max_input_length(model, tokenizer)
        examples, is_truncated = self.encode_inputs(rows, tokenizer, max_length)
        report_truncation(rows, is_truncated, max_length)
        warn_on_unknown_text(rows.name, *count_unknown_tokens(tokenizer, chain.from_iterable(examples.rows)))
        return compute_logits(model, examples, inference.batch_size, reduce)


class Classification(LabeledTask):
    name = "classification"
    auto_class = AutoModelForSequenceClassification
    pipeline_tag = "text-classification"
    usage = 'print(hf_gpt1_lstm.predict(name, ["A text to label."]))'
    inputs: tuple[FieldSpec, ...] = (
        FieldSpec("text", aliases=("sentence", "review", "content", "comment", "tweet", "sms")),
    )
    label = FieldSpec(
        "label",
        "label",
        aliases=("labels", "class", "category", "sentiment", "target", "intent", "intents", "categories"),
    )
    allows_scores = False  # whether fractional labels select regression without `problem_type`
    pass_count = 1  # of the backbone, for each row

    @property
    def input_type(self) -> InputType:  # type: ignore[override]
        return "text" if len(self.inputs) == 1 else "pair"

    def supports_model(self, config: PreTrainedConfig, class_name: str) -> bool:
        return super().supports_model(config, class_name) and (config.task_format or "classification") == self.name

    def get_defaults(self, model_source: ModelSource) -> dict[str, Any]:
        defaults = super().get_defaults(model_source)
        if model_source.is_pretrained_gpt1 and self.name == "classification":
            defaults |= {"learning_rate": 1e-4, "warmup_share": 0.1}
        elif isinstance(model_source.pretrained_config, LSTMConfig) and self.name == "classification":
            defaults |= {"min_steps": 150, "ngram_weight": 2}
        return defaults

    def derive_defaults(self, run_config: RunConfig, splits: DataSplits[Rows]) -> dict[str, Any]:
        config: Any = run_config.model_source.pretrained_config
        defaults = super().derive_defaults(run_config, splits)
        if config is None:
            return defaults
        fields, keeps_head = self.infer_label_fields(run_config, splits.unsplit)
        row_count, has_lists = len(splits.unsplit), fields["problem_type"] == MULTI_LABEL
        if self.input_type == "pair":
            defaults["ngram_weight"] = derive_overlap_weight(row_count, has_lists)
        if not run_config.model_source.is_pretrained_gpt1:
            return defaults
        pool_layers = config.pool_layers if keeps_head else self.name == "classification"
        if "pool_layers" in run_config.overrides:
            pool_layers = run_config.config_fields["pool_layers"]
        if self.name != "classification" or not pool_layers:
            return defaults | {"pool_layers": pool_layers}
        return derive_gpt1_defaults(config.n_layer, row_count, len(fields["id2label"]), has_lists)

    def build_batch_sampler(self, run_config: RunConfig, dataset: Dataset, model: PreTrainedModel) -> BatchSampler:
        """A name such as `card_arrival` is one more text of its class. Only the batches have these rows."""
        train, labels, count = dataset.train, dataset.train.labels or (), run_config.settings.class_name_rows
        if count and self.name == "classification" and isinstance(labels[0], int):  # not scores, lists or soft labels
            names = get_class_names(dataset.config) or ()
            texts = {label: WORD_BOUNDARY.sub(" ", names[label]) for label in sorted({*labels})}
            texts = {label: text for label, text in texts.items() if re.search(r"[^\W\d]{2}", text)}
            rows, _ = encode_with_template(
                dataset.tokenizer, [*texts.values()], None, dataset.tokenizer.model_max_length
            )
            train = replace(
                train, rows=train.rows + [[ids] for ids in rows] * count, labels=[*labels, *[*texts] * count]
            )
        return super().build_batch_sampler(run_config, replace(dataset, train=train), model)

    def resolve_max_length(self, config: PreTrainedConfig, settings: TrainingConfig) -> int:
        if self.name == "classification" and settings.encoding_version > 2:  # the model reads a long text in chunks
            return settings.max_length or MAX_TEXT_TOKENS
        return super().resolve_max_length(config, settings)

    def build_model(self, run_config: RunConfig, dataset: Dataset) -> PreTrainedModel:
        max_length = dataset.tokenizer.model_max_length
        model = super().build_model(run_config, dataset)
        dataset.tokenizer.model_max_length = max_length  # `add_task_tokens` limits it to the model's positions
        if model.config.pool_layers and not dataset.keeps_head:
            # The auxiliary loss needs the top block.
            has_fixed_depth = model.config.lm_coef > 0 or {"n_layer", "num_hidden_layers"} & {*run_config.config_fields}
            can_drop_blocks = run_config.model_source.is_pretrained_gpt1 and not has_fixed_depth
            fit_layer_pooler(model.to(select_device(run_config.settings.device)), dataset.train, can_drop_blocks)
        if dataset.keeps_head and model.config.ngram_weight:
            trained_class_count = len(getattr(run_config.model_source.pretrained_config, "id2label", ()))
            prepare_continued_term(model, dataset.train, trained_class_count, self.input_type == "pair")
        if model.config.ngram_weight:
            model.config.ngram_overlap = self.input_type == "pair"
        return model

    def get_data_format(self, config: PreTrainedConfig) -> DataFormat:
        problem_type = MULTI_LABEL if is_multi_label(config) else SINGLE_LABEL
        return get_data_format(config) | {"problem_type": problem_type, "class_names": get_class_names(config) or ()}

    def get_training_format(self, run_config: RunConfig, train: Rows | None = None) -> DataFormat:
        if train is not None:
            problem_type = MULTI_LABEL if label_lists.has_label_lists(train) else SINGLE_LABEL
            names = tuple(label_lists.list_class_names(train))
            return {"columns": train.columns, "problem_type": problem_type, "class_names": names}
        if run_config.settings.validation_version == 1:  # its release had no multi-label training
            return {}
        saved = DataFormat(problem_type=run_config.config_fields.get("problem_type"))
        config = run_config.model_source.get_head_config(self.auto_class, self.name)
        if config is not None and not has_several_scores(config):
            saved["class_names"] = get_class_names(config) or ()
            saved["problem_type"] = saved["problem_type"] or (MULTI_LABEL if is_multi_label(config) else None)
        return saved

    def infer_label_fields(self, run_config: RunConfig, rows: Rows) -> tuple[dict[str, Any], bool]:
        overrides, is_legacy = run_config.config_fields, run_config.settings.encoding_version == 1
        problem_type = overrides.get("problem_type")
        trained = None if is_legacy else self._get_trained_labels(run_config, rows)
        if label_lists.has_label_lists(rows):
            names = label_lists.infer_list_classes(rows, problem_type, trained.names if trained else None)
            return build_label_maps(names) | {"problem_type": MULTI_LABEL}, trained is not None
        labels = infer_labels(
            rows, problem_type, may_be_scores=self.allows_scores, trained=trained, is_checked=is_legacy
        )
        keeps_head = trained is not None and labels.extends(trained)
        fields = build_label_maps(labels.names or ("score",))
        if labels.names is not None:
            if trained is not None and trained.names:
                _check_label_type(rows, trained.names)
            return fields | {"problem_type": "single_label_classification"}, keeps_head
        scores = labels.encode(rows)
        scale = {"score_mean": statistics.fmean(scores), "score_std": statistics.pstdev(scores) or 1.0}
        if keeps_head:  # its weights are in the units of the pretrained scale
            scale = {name: getattr(run_config.model_source.pretrained_config, name) for name in scale}
        return scale | overrides | fields | {"problem_type": "regression"}, keeps_head

    def list_classes(self, run_config: RunConfig, rows: Rows) -> Sequence[Collection[str]]:
        has_scores = self.infer_label_fields(run_config, rows)[0]["problem_type"] == "regression"
        return () if has_scores else label_lists.list_row_classes(rows)

    def _get_trained_labels(self, run_config: RunConfig, rows: Rows) -> LabelEncoder | None:
        """The labels of the pretrained model's head, if this run can continue to train it."""
        config = run_config.model_source.get_head_config(self.auto_class, self.name)
        if config is None or has_several_scores(config) or is_multi_label(config) != label_lists.has_label_lists(rows):
            return None
        if "pool_layers" in run_config.overrides and run_config.config_fields["pool_layers"] != config.pool_layers:
            return None
        was_concatenated = config.task_format == "similarity" and config.similarity_pooling == "concat"
        pooling = run_config.config_fields.get("similarity_pooling", config.similarity_pooling)
        if was_concatenated != (self.name == "similarity" and pooling == "concat"):
            return None
        names = get_trained_names(config, labels := list(chain.from_iterable(label_lists.list_row_classes(rows))))
        is_unnamed = names is not None and names[0] == "LABEL_0" and not match_labels(labels, names)
        return None if is_unnamed else LabelEncoder(names)

    def encode_labels(self, rows: Rows, config: PreTrainedConfig) -> Sequence[Any]:
        if is_multi_label(config):
            return label_lists.encode_label_lists(rows, get_class_names(config) or ())
        return LabelEncoder(get_class_names(config)).encode(rows)

    def encode_inputs(
        self, rows: Rows, tokenizer: TokenizersBackend, max_length: int, is_legacy: bool = False
    ) -> tuple[EncodedExamples, list[bool]]:
        first, *second = (
            [truncate_text(tokenizer, text, max_length) for text in rows.values[field.name]] for field in self.inputs
        )
        sequences, is_truncated = encode_with_template(tokenizer, first, second[0] if second else None, max_length)
        examples = EncodedExamples([[ids] for ids in sequences], None, has_options=False, pass_count=self.pass_count)
        return examples, is_truncated

    def decode_logits(self, logits: Tensor, config: PreTrainedConfig) -> list[Any]:
        if is_multi_label(config):
            return (logits > 0).long().tolist()
        return logits[:, 0].tolist() if logits.shape[1] == 1 else super().decode_logits(logits, config)

    def compare_labels(self, predictions: Sequence, references: Sequence, config: PreTrainedConfig) -> Metrics:
        from hf_gpt1_lstm.metrics import classification, compute_metric

        if (names := get_class_names(config)) is None:
            return compute_metric(classification.Correlation, predictions, references)
        if is_multi_label(config):
            return compute_metric(classification.MultiLabelMetrics, predictions, references)
        return compute_metric(classification.ClassificationMetrics, predictions, references, class_names=names)

    def build_report(self, decisions: Sequence[tuple], references: Sequence, config: PreTrainedConfig) -> Report:
        from hf_gpt1_lstm.metrics import reports

        predictions, confidences = zip(*decisions, strict=True)
        if (names := get_class_names(config)) is None:
            return reports.build_regression_report(predictions, references)
        if is_multi_label(config):
            return reports.build_multi_label_report(predictions, references, confidences, names)
        return reports.build_single_label_report(predictions, references, confidences, names)

    def compute_predictions(
        self, model: PreTrainedModel, tokenizer: TokenizersBackend, rows: Rows, inference: InferenceConfig
    ) -> list[Record]:
        decode, has_lists = partial(self.decode_logits, config=model.config), is_multi_label(model.config)
        if (names := get_class_names(model.config)) is None:
            scores = self.run_model(model, tokenizer, rows, inference, decode)
            return [{"prediction": score} for score in scores]

        def build_records(logits: Tensor) -> Iterator[Record]:
            class_ids = logits.topk(min(len(names), MAX_LISTED_CLASSES)).indices.sort().values
            probabilities = (logits.sigmoid() if has_lists else logits.softmax(dim=1)).gather(1, class_ids)
            for best, ids, values in zip(decode(logits), class_ids.tolist(), probabilities.tolist(), strict=True):
                listed = {names[index]: value for index, value in zip(ids, values, strict=True)}
                yield {"prediction": list(compress(names, best)) if has_lists else names[best], "probabilities": listed}

        return self.run_model(model, tokenizer, rows, inference, build_records)

    def build_rows_from_texts(self, texts: Sequence[str]) -> list[Any]:
        field_count = len(self.inputs)
        if len(texts) % field_count:
            names = ", ".join(field.name for field in self.inputs)
            raise InputError(f"This model reads pairs. Pass {format_argument('text')} twice: {names}.")
        return [tuple(texts[start : start + field_count]) for start in range(0, len(texts), field_count)]


def build_label_maps(names: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


def is_multi_label(config: PreTrainedConfig) -> bool:
    return config.problem_type == MULTI_LABEL


def has_several_scores(config: PreTrainedConfig) -> bool:
    return config.problem_type == "regression" and config.num_labels != 1


def get_class_names(config: PreTrainedConfig) -> tuple[str, ...] | None:
    """None for a regression model."""
    if has_several_scores(config):
        raise InputError("This model predicts several scores a row. Call it directly, or through a `pipeline`.")
    names = tuple(name for _, name in sorted((config.id2label or {}).items()))
    return None if len(names) == 1 and not is_multi_label(config) else names


def get_trained_names(config: PreTrainedConfig, labels: Iterable[str]) -> tuple[str, ...] | None:
    """`get_class_names`. transformers' placeholders (LABEL_0, ...) become class ids if all `labels` are such ids."""
    names = get_class_names(config)
    ids = tuple(map(str, range(len(names or ()))))
    return ids if names == tuple(f"LABEL_{index}" for index in ids) and set(labels) <= set(ids) else names


def _check_label_type(rows: Rows, trained_names: Sequence[str]) -> None:
    """Class numbers against class names, or the reverse, may denote the same classes, in an unknown order."""
    labels = sorted(set(rows.values["label"]))
    is_same_type = all(map(str.isdecimal, labels)) == all(map(str.isdecimal, trained_names))
    if not is_same_type and not match_labels(labels, trained_names):
        raise InputError(
            f"{rows.name} has the labels {format_values(labels)}, but the model's labels are "
            f"{format_values(trained_names)}. Datasets number their classes differently, so write the model's labels."
        )
