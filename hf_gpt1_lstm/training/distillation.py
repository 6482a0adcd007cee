"""Distillation (Hinton et al. 2015): a student trains on a teacher's predictions, for real and for generated texts."""

import os
import random
from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields, replace
from itertools import accumulate, compress, islice, takewhile, tee
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from hf_gpt1_lstm.data.augmentation import Row, count_units, count_words, iter_augmented_rows
from hf_gpt1_lstm.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, match_labels
from hf_gpt1_lstm.data.readers.rows import Rows, read_rows
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.loading.model_source import ModelSource
from hf_gpt1_lstm.tasks.base import DataSplits, RunConfig, SoftLabels, Task
from hf_gpt1_lstm.tasks.classification import Classification, get_trained_names, is_multi_label
from hf_gpt1_lstm.tasks.registry import TASKS, get_task_for_model
from hf_gpt1_lstm.training.teacher import Teacher
from hf_gpt1_lstm.utils.messages import format_argument, format_setting, format_values

STUDENT_MODEL = "lstm"
# Soft labels and augmentation take over from these regularizers, and a step without the adversarial pass is faster.
DISABLED_REGULARIZERS = ("label_smoothing", "adversarial_epsilon")
# These bound the teacher's work on a large file. It mostly repeats the labels that it was trained on.
MAX_RELABELED_WORDS, MAX_AUGMENTED_WORDS = 150_000, 200_000
MAX_AUGMENTATION_RATIO = 20  # attempts for each real row
TARGET_TYPES = {SINGLE_LABEL: "one class a row", MULTI_LABEL: "several labels a row", REGRESSION: "a score"}


@dataclass(frozen=True, kw_only=True)
class DistillationRunConfig(RunConfig):
    """A run whose training split is extended, and labeled by `teacher`. Validation keeps the true labels."""

    task: Classification
    teacher: ModelSource
    unlabeled: DataSource | None
    cache_directory: Path  # of the teacher's logits, until the run finishes

    @property
    def reads_standard_input(self) -> bool:
        return super().reads_standard_input or (self.unlabeled is not None and self.unlabeled.name == "-")

    def build_record(self, fingerprint: str) -> dict[str, Any]:
        return super().build_record(fingerprint) | {"teacher": self.teacher.public_name}

    def derive_defaults(self, splits: DataSplits) -> dict[str, Any]:
        defaults = super().derive_defaults(splits)
        return defaults | {name: 0.0 for name in DISABLED_REGULARIZERS if name in defaults}

    def load_splits(self) -> DataSplits[Rows]:
        splits, task = super().load_splits(), self.task
        labels = PreTrainedConfig(**task.infer_label_fields(self, splits.unsplit)[0])
        label_indices = self._match_teacher_labels(labels, splits.unsplit.name)
        labeled = task.list_inputs(splits.train)
        # Augmentation starts from these rows only, so nothing that derives from a validation row is trained on.
        seen_keys = set(map(task.get_split_key, [*labeled, *task.list_inputs(splits.valid)]))
        unlabeled = self._filter_new_rows(self._read_unlabeled_rows(splits.train), seen_keys)
        teacher = Teacher(task, self.teacher, self.settings)
        augmented = self._filter_new_rows(self._augment_rows(labeled + unlabeled, teacher), seen_keys)

        inputs = zip(task.inputs, zip(*labeled, *unlabeled, *augmented, strict=True), strict=True)
        rows = replace(splits.train, values={field.name: list(column) for field, column in inputs})
        rows.locations = rows.locations + [("unlabeled row", number + 1) for number in range(len(unlabeled))]
        rows.locations += [("augmented row", number + 1) for number in range(len(augmented))]
        shuffled = random.Random(self.settings.seed).sample(range(len(labeled)), len(labeled))
        relabeled = sorted(shuffled[: _count_rows_within((labeled[i] for i in shuffled), MAX_RELABELED_WORDS)])
        indices = [*relabeled, *range(len(labeled), len(rows))]
        logits = teacher.compute_logits(rows.select(indices), self.cache_directory)[:, label_indices]
        if not logits.isfinite().all():
            raise InputError(f"The teacher {self.teacher.name} has non-finite logits. Check its weights.")

        targets = torch.zeros(len(rows), len(label_indices))
        targets[: len(labeled)] = _encode_true_labels(task.encode_labels(splits.train, labels), labels)
        targets[indices] = _convert_logits(logits, labels)
        rows.values["label"] = _decode_targets(targets, labels)
        summary = {"unlabeled rows": len(unlabeled), "augmented rows": len(augmented)}
        summary["teacher-labeled rows"] = len(indices)
        summary |= {"validation rows": 0} if splits.valid is splits.train else {}
        soft_labels = SoftLabels([array("f", target.tobytes()) for target in targets.numpy()], teacher.digest, summary)
        return replace(splits, train=rows, soft_labels=soft_labels)

    def _match_teacher_labels(self, labels: PreTrainedConfig, data_name: str) -> list[int]:
        """The index of each of the student's `labels` among the teacher's outputs."""
        config: Any = self.teacher.pretrained_config
        names = list(labels.label2id or ())
        teacher_names = get_trained_names(config, names)
        problem_type = MULTI_LABEL if is_multi_label(config) else SINGLE_LABEL if teacher_names else REGRESSION
        if problem_type != labels.problem_type:
            raise InputError(
                f"The teacher predicts {TARGET_TYPES[problem_type]}, but {data_name} has "
                f"{TARGET_TYPES[str(labels.problem_type)]}. Pass a teacher that was trained on such data or, if the "
                f"labels were misread, set {format_setting('problem_type', problem_type)}."
            )
        if teacher_names is None:
            return [0]
        matches = match_labels(names, teacher_names)
        unknown, missing = [name for name in names if name not in matches], set(teacher_names) - set(matches.values())
        if unknown or missing:
            differences = [f"only {data_name} has {format_values(unknown)}"] if unknown else []
            differences += [f"only the teacher has {format_values(sorted(missing))}"] if missing else []
            raise InputError(f"The labels differ: {'; '.join(differences)}. Use data with the teacher's labels.")
        return [teacher_names.index(matches[name]) for name in names]

    def _read_unlabeled_rows(self, train: Rows) -> list[Row]:
        if self.unlabeled is None:
            return []
        options = self.unlabeled.get_options("train", train.columns)
        return self.task.list_inputs(read_rows(self.unlabeled.data, self.task.inputs, options))

    def _augment_rows(self, rows: list[Row], teacher: Teacher) -> list[Row]:
        if (row_count := self.settings.augmented_rows) == 0:
            return []
        variants = iter_augmented_rows(rows, teacher.find_neighbors(count_words(rows)), self.settings.seed)
        if row_count is not None:
            return list(islice(variants, row_count))
        variants, copies = tee(islice(variants, MAX_AUGMENTATION_RATIO * len(rows)))
        return list(islice(variants, _count_rows_within(copies, MAX_AUGMENTED_WORDS)))

    def _filter_new_rows(self, rows: list[Row], seen_keys: set[Hashable]) -> list[Row]:
        """The rows with text whose split key is not in `seen_keys`, to which it is then added."""
        new_rows = []
        for row in rows:
            if (key := self.task.get_split_key(row)) not in seen_keys and any(map(str.strip, row)):
                seen_keys.add(key)
                new_rows.append(row)
        return new_rows


def add_teacher(
    run_config: RunConfig, name: str | os.PathLike | None, unlabeled: DataSource | None, cache_directory: Path
) -> RunConfig:
    """`run_config` as a distillation from the model `name`, if there is one. No weights or data are read."""
    argument = format_argument("teacher")
    if name is None:
        if unlabeled is not None or run_config.settings.augmented_rows:
            option = "augmented_rows" if unlabeled is None else format_argument("unlabeled_data")
            raise InputError(f"{option} needs a model that labels the rows. Add {argument}, or omit it.")
        return run_config
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"{argument} must be a directory or a Hub id, not a {type(name).__name__}.")
    if run_config.resolve_for_model:  # no model was named
        run_config = run_config.resolve_for_model(STUDENT_MODEL)
    source = _resolve_teacher(run_config.task, name)
    values = {field.name: getattr(run_config, field.name) for field in fields(run_config)}
    return DistillationRunConfig(**values, teacher=source, unlabeled=unlabeled, cache_directory=cache_directory)


def _resolve_teacher(task: Task, name: str | os.PathLike) -> ModelSource:
    if not isinstance(task, Classification):
        supported = ", ".join(other.name for other in TASKS.values() if isinstance(other, Classification))
        raise InputError(f"{format_argument('teacher')} applies to the tasks {supported}, not to {task.name}.")
    config = (source := task.resolve_model_source(name)).pretrained_config
    if config is None or (teacher_task := get_task_for_model(config)) is not task:
        description = "an untrained architecture" if config is None else f"a model for the task {teacher_task.name}"
        raise InputError(
            f"The teacher {os.fspath(name)} is {description}. Pass a model that `train {task.name}` has fine-tuned."
        )
    return source


def _count_rows_within(rows: Iterable[Row], max_words: int) -> int:
    """The length of the longest prefix of `rows` that has at most `max_words` words."""
    return sum(1 for _ in takewhile(lambda total: total <= max_words, accumulate(map(count_units, rows))))


def _encode_true_labels(encoded_labels: Any, labels: PreTrainedConfig) -> Tensor:
    values = torch.tensor(encoded_labels)
    values = F.one_hot(values, len(labels.id2label or ())) if labels.problem_type == SINGLE_LABEL else values
    return values.float().view(len(values), -1)


def _convert_logits(logits: Tensor, labels: PreTrainedConfig) -> Tensor:
    """Probabilities, or the scores themselves."""
    if labels.problem_type == REGRESSION:
        return logits
    return logits.sigmoid() if is_multi_label(labels) else logits.softmax(dim=1)


def _decode_targets(targets: Tensor, labels: PreTrainedConfig) -> list[Any]:
    """Each target's label cell, for the steps that need hard labels, such as counting the classes."""
    names = list(labels.label2id or ())
    if labels.problem_type == REGRESSION:
        return list(map(str, targets[:, 0].tolist()))
    if is_multi_label(labels):
        return [list(compress(names, row)) for row in (targets > 0.5).tolist()]
    return [names[index] for index in targets.argmax(dim=1).tolist()]
