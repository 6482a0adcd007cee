"""The `Task` interface, through which the training loop, the API and the model cards use every task."""

import hashlib
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, final

import torch
from transformers import PreTrainedConfig, PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.batching.samplers import BatchSampler, BucketBatchSampler, RandomBatchSampler
from hf_gpt1_lstm.data.groups import group_rows
from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.data.splits import Split, exclude_validation_rows, normalize_key, split_labeled_rows, split_rows
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.decoding import InferenceConfig
from hf_gpt1_lstm.inference.results import Alignment
from hf_gpt1_lstm.loading import pretrained
from hf_gpt1_lstm.loading.bidirectional_defaults import DataProfile, InputType, derive_bidirectional_defaults
from hf_gpt1_lstm.loading.embeddings import add_task_tokens
from hf_gpt1_lstm.loading.model_source import RELEASED_GPT1, TEXT_MODELS, ModelSource
from hf_gpt1_lstm.loading.ngram_tables import extend_ngram_embeddings
from hf_gpt1_lstm.loading.pretrained import DataFormat
from hf_gpt1_lstm.models.configuration_utils import HeadsConfig
from hf_gpt1_lstm.models.processing_captioner import ImageCaptionerProcessor
from hf_gpt1_lstm.plots.attention import find_fonts
from hf_gpt1_lstm.tokenization.encoding import encode_batch
from hf_gpt1_lstm.tokenization.templates import add_task_template, count_unknown_tokens
from hf_gpt1_lstm.training_config import TrainingConfig, merge_settings, split_settings
from hf_gpt1_lstm.utils.messages import format_argument

type Metrics = dict[str, float]
type Report = dict[str, Any]  # metrics, and for labeled tasks the details in `report_tables.DETAIL_KEYS`
type Calibrator = Callable[[PreTrainedModel], Report]
type DrawPlot = Callable[[int, list[str]], None]  # takes a row's index and the fonts
type Record = dict[str, Any]  # one row's result, with the key "prediction"


@dataclass(frozen=True)
class RunConfig:
    """The inputs of a training run."""

    task: Task
    train: DataSource
    valid: DataSource | None
    model_source: ModelSource
    recipe: str | None  # its name, without any directory
    defaults: dict[str, Any]
    overrides: dict[str, Any]  # from the recipe and the caller
    stored_defaults: dict[str, Any] | None = None  # of the unfinished run that is resumed; they replace `defaults`
    # Set if the data selects the model: this config then serves only to read it. The argument is the model's name.
    resolve_for_model: Callable[[str], RunConfig] | None = None
    train_examples: Any = None  # if already read, since a pipe or an iterator can be read only once
    temporary_directory: Path = Path()  # set by `prepare`, and deleted after the run

    @cached_property
    def settings(self) -> TrainingConfig:
        return self._resolve_values()[0]

    @property
    def config_fields(self) -> dict[str, Any]:
        return self._resolve_values()[1]

    @property
    def values(self) -> dict[str, Any]:
        return asdict(self.settings) | self.config_fields

    @property
    def reads_standard_input(self) -> bool:
        return any(source and source.name == "-" for source in (self.train, self.valid))

    def _resolve_values(self) -> tuple[TrainingConfig, dict[str, Any]]:
        values = merge_settings(self.stored_defaults or self.defaults, self.overrides)
        return split_settings(values, self.model_source.get_config_types())

    def prepare(self, temporary_directory: Path) -> TrainingComponents:
        torch.manual_seed(self.settings.seed)
        return self.task.prepare(replace(self, temporary_directory=temporary_directory))

    def load_splits(self) -> DataSplits:
        """The task's splits. Distillation overrides this and `derive_defaults`."""
        return self.task.load_splits(self)

    def derive_defaults(self, splits: DataSplits) -> dict[str, Any]:
        return self.task.derive_defaults(self, splits)

    def build_record(self, fingerprint: str) -> dict[str, Any]:
        """The entries of `run.json` that identify the run."""
        names = {"task": self.task.name, "model": self.model_source.public_name, "recipe": self.recipe}
        names |= {"revision": revision} if (revision := self.model_source.revision) else {}
        return names | {"settings": self.values, "data": fingerprint}


@dataclass(frozen=True)
class SoftLabels:
    """A teacher's predictions. They replace the labels in the batches, and nowhere else."""

    targets: Sequence[Sequence[float]]  # for each training example, the probabilities or the score
    fingerprint: str  # of the teacher
    summary: dict[str, int]


@dataclass(frozen=True)
class DataSplits[Examples]:
    """The result of `Task.load_splits`."""

    train: Examples
    valid: Examples  # the same object as `train` if nothing is held out
    unsplit: Examples  # the training data with its held-out part, from which the label set is inferred
    duplicate_count: int
    validates_on_training_data: bool
    soft_labels: SoftLabels | None = None


@dataclass(frozen=True)
class EncodedDataset[Train, Valid, Tokenizer = TokenizersBackend]:
    """The result of `Task.encode_dataset`."""

    train: Train
    valid: Valid
    tokenizer: Tokenizer
    config: PreTrainedConfig  # the data determines the labels, the default size and `data_format`
    fingerprint_data: tuple  # a change of its format stops stored runs from resuming
    summary: dict[str, int]  # counts to report, such as rows and tokens
    keeps_head: bool = False  # whether the pretrained model's task head is trained further


type Dataset = EncodedDataset[Any, Any, Any]


@dataclass(frozen=True)
class TrainingComponents:
    """The result of `Task.prepare`: everything that the training loop needs."""

    run_config: RunConfig  # with the defaults that depend on the data
    model: PreTrainedModel
    tokenizer: TokenizersBackend | ImageCaptionerProcessor
    batch_sampler: BatchSampler
    validate: Callable[[], Metrics]
    metric_for_best_model: str
    fingerprint: str  # of the encoded data, to detect that a resumed run's data has changed
    summary: dict[str, int]
    lower_is_better: bool
    validates_on_training_data: bool  # if true, `validate` returns training metrics
    # Adjusts the best checkpoint's model on the validation data, and returns its final report.
    calibrate: Calibrator | None
    stops_early: bool  # under early_stopping_patience="auto"


class Task[Examples, Tokenizer, Model: PreTrainedModel](ABC):
    """`prepare`, `evaluate` and `predict` are fixed sequences of the hooks that follow them."""

    name: str
    auto_class: Any  # transformers' Auto classes have no public base class
    default_model: str
    metric_for_best_model: str
    pipeline_tag: str
    usage: str  # Python code for the model card, which uses the model at `name`
    pipeline_name: str | None = None  # of the pipeline that this package registers for the task
    architectures = TEXT_MODELS  # the values of `model` that train from scratch, and their config classes
    config_class: type[PreTrainedConfig] = PreTrainedConfig  # selects among the classes that share `name`
    specific_settings: tuple[str, ...] = ()  # the fields of `TrainingConfig` that no other task reads
    stops_early = False  # by default
    writes_text = False  # whether the decoding options of `InferenceConfig` apply

    @final
    def prepare(self, run_config: RunConfig) -> TrainingComponents:
        self.check_settings(run_config)
        splits = run_config.load_splits()
        run_config, dataset, model = self.build_from_splits(run_config, splits)
        sampled_dataset = dataset
        if soft_labels := splits.soft_labels:
            fingerprint_data = (*dataset.fingerprint_data, soft_labels.fingerprint)
            dataset = replace(dataset, fingerprint_data=fingerprint_data, summary=dataset.summary | soft_labels.summary)
            sampled_dataset = replace(dataset, train=replace(dataset.train, labels=soft_labels.targets))
        metric = self.get_metric_for_best_model(model.config, run_config.settings)
        duplicates = {"dropped duplicates": splits.duplicate_count} if splits.duplicate_count else {}
        return TrainingComponents(
            run_config=run_config,
            model=model,
            tokenizer=dataset.tokenizer,
            batch_sampler=self.build_batch_sampler(run_config, sampled_dataset, model),
            validate=self.build_validator(run_config, dataset, model),
            calibrate=self.build_calibrator(run_config, dataset, model, not splits.validates_on_training_data),
            stops_early=self.stops_early,
            metric_for_best_model=metric,
            lower_is_better=metric == "perplexity",
            fingerprint=self.compute_fingerprint(dataset, model),
            summary=dataset.summary | duplicates,
            validates_on_training_data=splits.validates_on_training_data,
        )

    @final
    def build_from_splits(self, run_config: RunConfig, splits: DataSplits[Examples]) -> tuple[RunConfig, Dataset, Any]:
        """`run_config` with the defaults that depend on the data, the encoded data, and the initial model."""
        run_config = replace(run_config, defaults=run_config.defaults | run_config.derive_defaults(splits))
        tokenizer = self.build_tokenizer(run_config, splits.train)
        dataset = self.encode_dataset(run_config, splits, tokenizer)
        model = self.build_model(run_config, dataset)
        return run_config, dataset, model

    @final
    def evaluate(self, model: Model, tokenizer: Tokenizer, source: DataSource, inference: InferenceConfig) -> Report:
        examples = self.load_test_examples(model, tokenizer, source, inference)
        groups = {} if source.group_by is None else group_rows(examples, source.group_by)
        compute_report = partial(self.compute_metrics, model, tokenizer, inference=inference)
        report = compute_report(examples)
        reports = {name: compute_report(rows) | {"row_count": len(rows)} for name, rows in groups.items()}
        return report | {"groups": reports} if groups else report

    @final
    def predict(
        self, model: Model, tokenizer: Tokenizer, source: DataSource, inference: InferenceConfig
    ) -> list[Record]:
        rows = self.load_inputs(source, model.config)
        return rows.merge_results(self.compute_predictions(model, tokenizer, rows, inference))

    # Models

    @abstractmethod
    def supports_model(self, config: PreTrainedConfig, class_name: str) -> bool:
        """Whether a saved model belongs to this task."""

    def resolve_model_source(self, name: str | os.PathLike) -> ModelSource:
        return ModelSource.from_name(name, self.architectures)

    def load_model(self, name: str | os.PathLike, config: PreTrainedConfig) -> PreTrainedModel:
        return pretrained.load_weights(self.auto_class, name, config)

    def load_tokenizer(self, name: str | os.PathLike) -> Any:
        return pretrained.load_tokenizer(name)

    # Data

    @abstractmethod
    def load_examples(
        self, source: DataSource, split: str, saved: DataFormat, settings: TrainingConfig | None
    ) -> Examples:
        """Read inputs with their targets. `saved` describes the training data; `settings` is None in `evaluate`."""

    def load_test_examples(
        self, model: Model, tokenizer: Tokenizer, source: DataSource, inference: InferenceConfig
    ) -> Any:
        """The input of `compute_metrics`. It may contain each row's result, so that groups do not recompute it."""
        return self.load_examples(source, "test", self.get_data_format(model.config), None)

    def get_data_format(self, config: PreTrainedConfig) -> DataFormat:
        """The `saved` argument of `load_examples`, in `evaluate`."""
        return pretrained.get_data_format(config)

    def get_training_format(self, run_config: RunConfig, train: Any = None) -> DataFormat:
        """The `saved` argument for the training data or, given the `train` examples, for the validation data."""
        return {} if train is None else {"columns": train.columns}

    def load_inputs(self, source: DataSource, config: PreTrainedConfig) -> Rows:
        """Read inputs without targets, for `predict`."""
        raise NotImplementedError

    def load_training_examples(self, run_config: RunConfig) -> Examples:
        if run_config.train_examples is not None:
            return run_config.train_examples
        return self.load_examples(run_config.train, "train", self.get_training_format(run_config), run_config.settings)

    def load_splits(self, run_config: RunConfig) -> DataSplits[Examples]:
        """Load the training and the validation data. No split key occurs in both."""
        settings = run_config.settings

        def list_keys(examples: Examples) -> Sequence[Hashable]:
            inputs = self.list_inputs(examples)
            return list(map(self.get_split_key, inputs)) if settings.deduplicate_validation else inputs

        train: Any = self.load_training_examples(run_config)
        valid: Any = train
        if run_config.valid is None:
            split = self.split_examples(run_config, train, list_keys(train))
        else:
            saved = self.get_training_format(run_config, train)
            valid = self.load_examples(run_config.valid, "validation", saved, settings)
            split = Split(list(range(len(train))), list(range(len(valid))))
            if settings.deduplicate_validation:
                split = exclude_validation_rows(train.name, list_keys(train), list_keys(valid))
        selected = train.select(split.train)
        valid = selected if valid is train and split.validates_on_training_data else valid.select(split.valid)
        return DataSplits(selected, valid, train, split.duplicate_count, split.validates_on_training_data)

    def split_examples(self, run_config: RunConfig, examples: Any, keys: Sequence[Hashable]) -> Split:
        """Hold out the validation examples. `keys` has each example's split key."""
        return Split(*split_rows(examples.name, keys, run_config.settings.valid_share, run_config.settings.seed))

    def list_inputs(self, examples: Examples) -> Sequence[Hashable]:
        """Each example without its target, for `load_splits`."""
        raise NotImplementedError

    def get_split_key(self, inputs: Any) -> Hashable:
        """Examples with an equal key are duplicates."""
        return normalize_key(inputs)

    @abstractmethod
    def list_texts(self, examples: Examples) -> Iterable[str]:
        """The texts that a vocabulary is learned from."""

    def build_rows_from_texts(self, texts: Sequence[str]) -> list[Any]:
        """Group the values of `--text` into rows for `predict`."""
        return list(texts)

    # Training

    @abstractmethod
    def get_defaults(self, model_source: ModelSource) -> dict[str, Any]:
        """The default settings that differ from `TrainingConfig`'s."""

    def derive_defaults(self, run_config: RunConfig, splits: DataSplits[Examples]) -> dict[str, Any]:
        """The default settings and config fields that depend on the data. They update those of `get_defaults`."""
        return {}

    def check_settings(self, run_config: RunConfig) -> None:  # noqa: B027 (an optional hook)
        """Raise `InputError` for an unsupported setting, before the data is read."""

    def build_tokenizer(self, run_config: RunConfig, examples: Examples) -> Any:
        return run_config.model_source.build_tokenizer(self.list_texts(examples), run_config.settings)

    @abstractmethod
    def encode_dataset(self, run_config: RunConfig, splits: DataSplits[Examples], tokenizer: Tokenizer) -> Dataset:
        """Encode and check the data, and derive the model's config from it."""

    def build_model(self, run_config: RunConfig, dataset: Dataset) -> Any:
        return run_config.model_source.build_model(self.auto_class, dataset.config, dataset.keeps_head)

    def build_from_texts(self, run_config: RunConfig, texts: list[str]) -> tuple[Any, Tokenizer]:
        """The initial model and its tokenizer for `init`, without examples. A pretrained model needs no `texts`."""
        raise InputError(f"{self.name} needs examples with their targets. Pass them as {format_argument('data')}.")

    def build_batch_sampler(self, run_config: RunConfig, dataset: Dataset, model: Model) -> BatchSampler:
        return RandomBatchSampler(dataset.train, run_config.settings)

    @abstractmethod
    def build_validator(self, run_config: RunConfig, dataset: Dataset, model: Model) -> Callable[[], Metrics]:
        """A function that computes the metrics of `model` on `dataset.valid`."""

    def build_calibrator(
        self, run_config: RunConfig, dataset: Dataset, model: Model, is_held_out: bool
    ) -> Calibrator | None:
        """`model` is the initial one. `is_held_out` is false if `dataset.valid` has training rows."""
        return None

    def get_metric_for_best_model(self, config: PreTrainedConfig, settings: TrainingConfig) -> str:
        return self.metric_for_best_model

    def compute_fingerprint(self, dataset: Dataset, model: Model) -> str:
        return compute_json_digest(dataset.fingerprint_data)

    # Inference

    @abstractmethod
    def compute_metrics(
        self, model: Model, tokenizer: Tokenizer, examples: Examples, inference: InferenceConfig
    ) -> Report: ...

    def compute_predictions(
        self, model: Model, tokenizer: Tokenizer, rows: Rows, inference: InferenceConfig
    ) -> list[Record]:
        """One record for each row, in order."""
        raise NotImplementedError


CHARACTERS_PER_TOKEN = 4  # an estimate, for selecting the model size


class FineTuningTask(Task[Rows, TokenizersBackend, PreTrainedModel]):
    """A task whose inputs are wrapped in `start`, `delimiter` and `extract`: Radford et al. (2018), section 3.3."""

    default_model = RELEASED_GPT1
    stops_early = True
    pretrained_gpt1_defaults: dict[str, Any] = {}  # `TrainingConfig` has the paper's recipe
    splits_small_files = False
    input_type: InputType | None = None  # None if the recurrent model is causal by default

    def supports_model(self, config: PreTrainedConfig, class_name: str) -> bool:
        head_suffix = self.auto_class.__name__.removeprefix("AutoModel")
        return isinstance(config, HeadsConfig) and class_name.endswith(head_suffix)

    def get_defaults(self, model_source: ModelSource) -> dict[str, Any]:
        if model_source.is_pretrained_gpt1:
            return dict(self.pretrained_gpt1_defaults)
        learning_rate, warmup_share = (2e-3, 0.05) if model_source.is_recurrent else (5e-4, 0.1)
        defaults = {"learning_rate": learning_rate, "warmup_share": warmup_share, "epochs": 5}
        return defaults | {"min_steps": 300} if model_source.pretrained_config is None else defaults

    def derive_defaults(self, run_config: RunConfig, splits: DataSplits[Rows]) -> dict[str, Any]:
        texts, classes = list(self.list_texts(splits.train)), self.list_classes(run_config, splits.unsplit)
        return self._derive_recurrent_defaults(run_config, texts, len(splits.train), classes)

    def _derive_recurrent_defaults(
        self, run_config: RunConfig, texts: list[str], row_count: int, classes: Sequence[Collection[str]] = ()
    ) -> dict[str, Any]:
        source = run_config.model_source
        if getattr(source.pretrained_config, "matches_pairs", False) and self.input_type != "pair":
            remedy = f"Use {format_argument('model', 'lstm')} to train from scratch."
            raise InputError(f"{source.name} compares the two texts of a pair, which {self.name} lacks. {remedy}")
        if self.input_type is None or not source.is_bidirectional(run_config.config_fields):
            return {}
        class_count, is_multi_label = len(set(chain.from_iterable(classes))), any(len(row) != 1 for row in classes)
        profile = DataProfile(texts, row_count, max(class_count, 2), self.input_type, is_multi_label)
        defaults = derive_bidirectional_defaults(profile, is_from_scratch=source.pretrained_config is None)
        if run_config.settings.vocab_size:  # it may be too small for byte pairs
            defaults.pop("vocabulary", None)
        return defaults

    def split_examples(self, run_config: RunConfig, examples: Rows, keys: Sequence[Hashable]) -> Split:
        if (settings := run_config.settings).validation_version == 1 or self.writes_text or self.splits_small_files:
            return super().split_examples(run_config, examples, keys)
        classes, is_legacy = self.list_classes(run_config, examples), settings.validation_version == 2
        return split_labeled_rows(examples.name, keys, classes, settings.valid_share, settings.seed, is_legacy)

    def list_classes(self, run_config: RunConfig, rows: Rows) -> Sequence[Collection[str]]:
        """Each row's classes. Empty if the labels are not classes."""
        return ()

    def build_tokenizer(self, run_config: RunConfig, examples: Rows) -> TokenizersBackend:
        add_task_template(tokenizer := super().build_tokenizer(run_config, examples))
        return tokenizer

    def build_config(
        self, run_config: RunConfig, texts: Iterable[str], tokenizer: TokenizersBackend, fields: dict[str, Any]
    ) -> HeadsConfig:
        """The config with `fields`, sized for the training `texts`. Also sets `tokenizer.model_max_length`."""
        token_count = sum(map(len, texts)) // CHARACTERS_PER_TOKEN
        size = run_config.model_source.get_default_model_size(token_count)
        overrides = run_config.config_fields | fields | {"task_format": self.name}
        config = run_config.model_source.build_config(tokenizer, size, overrides)
        assert isinstance(config, HeadsConfig)
        tokenizer.model_max_length = self.resolve_max_length(config, run_config.settings)
        return config

    def resolve_max_length(self, config: PreTrainedConfig, settings: TrainingConfig) -> int:
        return pretrained.resolve_max_length(config, settings.max_length)

    def build_model(self, run_config: RunConfig, dataset: Dataset) -> PreTrainedModel:
        counts = count_unknown_tokens(dataset.tokenizer, chain.from_iterable(dataset.train.rows))
        run_config.model_source.require_known_text(run_config.train.name, *counts)
        add_task_tokens(model := super().build_model(run_config, dataset), dataset.tokenizer)
        if is_bidirectional(model.config) and not run_config.settings.lora_rank:
            extend_ngram_embeddings(model, dataset.tokenizer, list(chain.from_iterable(dataset.train.rows)))
        return model

    def build_batch_sampler(self, run_config: RunConfig, dataset: Dataset, model: PreTrainedModel) -> BatchSampler:
        sampler_class = BucketBatchSampler if is_bidirectional(model.config) else RandomBatchSampler
        return sampler_class(dataset.train, run_config.settings)

    def build_from_texts(self, run_config: RunConfig, texts: list[str]) -> tuple[Any, TokenizersBackend]:
        defaults = run_config.defaults | self._derive_recurrent_defaults(run_config, texts, len(texts))
        run_config = replace(run_config, defaults=defaults)
        add_task_template(tokenizer := run_config.model_source.build_tokenizer(texts, run_config.settings))
        config = self.build_config(run_config, texts, tokenizer, {})
        add_task_tokens(model := run_config.model_source.build_model(self.auto_class, config), tokenizer)
        if is_bidirectional(config) and texts:
            extend_ngram_embeddings(model, tokenizer, list(encode_batch(tokenizer, texts)))
        return model, tokenizer


def is_bidirectional(config: PreTrainedConfig) -> bool:
    return getattr(config, "bidirectional", False)


def compute_json_digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()


def add_alignments(
    records: list[Record], alignments: list[dict], inference: InferenceConfig, paths: list[Path], draw_plot: DrawPlot
) -> None:
    """Add the requested keys `alignment` and `plot` to each record."""
    tokens = (token for alignment in alignments for token in alignment.get("source", []) + alignment["target"])
    fonts = find_fonts(tokens) if paths else []
    for index, (record, alignment) in enumerate(zip(records, alignments, strict=True)):
        if inference.alignment:
            record["alignment"] = alignment if isinstance(alignment, Alignment) else Alignment(alignment)
        if paths:
            record["plot"] = str(paths[index]) if alignment["target"] else ""
            if record["plot"]:
                draw_plot(index, fonts)
