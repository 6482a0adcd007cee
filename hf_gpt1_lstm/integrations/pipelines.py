"""Pipelines for the tasks that transformers lacks. They run the code of `predict` and `score`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from transformers import AutoConfig, PreTrainedModel
from transformers.pipelines import PIPELINE_REGISTRY, Pipeline

from hf_gpt1_lstm.data.sources import DataSource, read_text_rows
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.scoring import iter_scores
from hf_gpt1_lstm.loading.pretrained import get_data_format
from hf_gpt1_lstm.models.configuration_gpt1 import GPT1Config
from hf_gpt1_lstm.tasks.registry import TASKS, build_inference_config, get_task_for_model
from hf_gpt1_lstm.tokenization.gpt1 import convert_upstream_tokenizer, is_upstream_tokenizer
from hf_gpt1_lstm.utils.global_state import use_eval_mode

type Record = dict[str, Any]
TASK_BY_PIPELINE = {task.pipeline_name: task.name for task in TASKS.values() if task.pipeline_name}
STREAM_CHUNK_ROWS = 1024  # an iterator is read this many rows at a time


class TaskPipeline(Pipeline):
    """`predict` as a pipeline. A list is passed whole to the task, which sorts and batches it."""

    _load_tokenizer: Any = True
    _load_processor: Any = False
    _load_image_processor = _load_video_processor = _load_feature_extractor = _load_processor

    def __init__(self, model: Any, tokenizer: Any = None, *, task: str, **kwargs: Any) -> None:
        # PEFT puts its adapters into the model that it wraps.
        self.base_model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.model_task = get_task_for_model(self.base_model)
        if self.model_task.name != TASK_BY_PIPELINE[task]:
            raise InputError(
                f"The pipeline {task} needs a model for the task {TASK_BY_PIPELINE[task]}, but was given one for "
                f"{self.model_task.name}. Use `hf_gpt1_lstm.predict` with it, or choose another pipeline."
            )
        if is_upstream_tokenizer(tokenizer):
            tokenizer = convert_upstream_tokenizer(tokenizer, self.base_model.config.to_dict())
        super().__init__(model, tokenizer, task=task, **kwargs)

    def __call__(self, inputs: Any, **options: Any) -> Record | list[Record] | Iterator[Record]:  # type: ignore[override]
        """One record for one row, a list for a list or a `Dataset`, and an iterator for any other iterable."""
        options = {"batch_size": self._batch_size} | self._forward_params | options
        if isinstance(inputs, list) or hasattr(inputs, "column_names"):
            return self._process_rows(inputs, options)
        if self.is_one_row(inputs):
            return self._process_rows([inputs], options)[0]
        rows = iter(inputs)
        chunks = iter(lambda: list(islice(rows, STREAM_CHUNK_ROWS)), [])
        return (record for chunk in chunks for record in self._process_rows(chunk, options))

    def is_one_row(self, inputs: Any) -> bool:
        is_iterable = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")  # as a KeyDataset is
        return isinstance(inputs, str | bytes | Mapping) or not is_iterable

    def _process_rows(self, rows: Any, options: dict[str, Any]) -> list[Record]:
        if isinstance(rows, list) and not rows:
            return []
        with self.device_placement(), self.get_inference_context()(), use_eval_mode(self.base_model):
            return self.postprocess(self._forward(self.preprocess(rows), **options))

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        return {}, options, {}

    def preprocess(self, rows: Any, **unused: Any) -> Any:  # type: ignore[override]
        return rows

    def _forward(self, rows: Any, columns: Any = None, keep_columns: bool = True, **options: Any) -> Any:  # type: ignore[override]
        inference_config = build_inference_config(self.model_task, options)
        tokenizer: Any = self.processor or self.tokenizer
        source = DataSource(rows, columns, keep_columns=keep_columns)
        return self.model_task.predict(self.base_model, tokenizer, source, inference_config)

    def postprocess(self, records: Any, **unused: Any) -> list[Record]:  # type: ignore[override]
        return records

    def save_pretrained(self, save_directory: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)
        if self.processor is not None:
            self.processor.save_pretrained(save_directory)


class MultipleChoicePipeline(TaskPipeline):
    def is_one_row(self, inputs: Any) -> bool:
        is_pair = isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[0], str)
        return is_pair or super().is_one_row(inputs)


class CaptioningPipeline(TaskPipeline):
    _load_tokenizer, _load_processor = False, True


class ScoringPipeline(TaskPipeline):
    """`score` as a pipeline."""

    def _forward(self, rows: Any, columns: Any = None, **options: Any) -> Any:  # type: ignore[override]
        tokenizer: Any = self.tokenizer
        saved_columns = get_data_format(self.base_model.config).get("columns")
        texts = read_text_rows(DataSource(rows, columns), saved_columns, options.get("document_columns"))
        return [score.to_dict() for score in iter_scores(self.base_model, tokenizer, texts, **options)]


class SavedModelLoader:
    """Replaces an Auto class, which would add a random head to a model that was saved for another task."""

    @staticmethod
    def from_pretrained(name: str, **options: Any) -> PreTrainedModel:
        config_options = {key: value for key, value in options.items() if key != "dtype"}
        config = AutoConfig.from_pretrained(name, **config_options)
        if config.model_type == "openai-gpt":
            config = GPT1Config.from_pretrained(name, **config_options)
        auto_class = get_task_for_model(config).auto_class
        return auto_class.from_pretrained(name, config=config, **options | {"use_safetensors": True})


PIPELINE_CLASSES = {"multiple-choice": MultipleChoicePipeline, "captioning": CaptioningPipeline, "lm": ScoringPipeline}


def register_pipelines() -> None:
    """Add each task's pipeline to `transformers.pipeline`."""
    # `register_pipeline` would make a pipeline save this file as remote code, which cannot run without the package.
    for name, task_name in TASK_BY_PIPELINE.items():
        pipeline_class = PIPELINE_CLASSES.get(task_name, TaskPipeline)
        modality = "multimodal" if pipeline_class._load_processor else "text"
        entry = {"impl": pipeline_class, "pt": (SavedModelLoader,), "type": modality}
        PIPELINE_REGISTRY.supported_tasks.setdefault(name, entry)
