"""The model card that a run writes beside its model, and that `push` uploads."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers import AutoModel, PreTrainedModel
from transformers.pipelines import get_supported_tasks

from hf_gpt1_lstm.data.readers.arrow import parse_hub_name
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.loading.model_source import TEXT_MODELS, ModelSource
from hf_gpt1_lstm.models.modeling_utils import MODEL_TAG
from hf_gpt1_lstm.plots.loss_curves import LOSS_PLOT_FILE, draw_curves, read_curves
from hf_gpt1_lstm.tasks.base import Task
from hf_gpt1_lstm.tasks.registry import load_task_model
from hf_gpt1_lstm.utils.files import choose_name, compute_digest, has_digest
from hf_gpt1_lstm.utils.report_tables import format_interval, iter_tables

CARD_FILE = "README.md"
TEMPLATE_PATH = Path(__file__).with_name("card_template.md")
# A card must contain no local path. `push` replaces this line with the repository's id.
NAME_LINE = "# Set `name` to this model's directory or Hub id."
NAME_LINE_PATTERN = re.compile(r"# Set `name` to this model's (directory|folder) or Hub id\.")  # or 0.2.0's wording
MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&!#~$:@]|(?<=\\)\(|(?<=www)\.")
MAX_LISTED_LABELS = 50
# The task attributes for the card of a backbone without a head.
BACKBONE_TASK = SimpleNamespace(
    name="feature extraction",
    pipeline_tag="feature-extraction",
    auto_class=AutoModel,
    usage='from transformers import pipeline\n\nprint(pipeline("feature-extraction", name)("A sentence to encode."))',
)


def describe_validation(name: str | None, is_training_data: bool) -> dict[str, Any]:
    """The data behind a run's metrics, for run.json. `name` is None for rows held out from the training data."""
    if is_training_data or name is None:
        return {"kind": "training" if is_training_data else "held-out"}
    data, dataset = _describe_data(name)
    hub_name = parse_hub_name(name)
    # Without @split, a reader may have chosen a split of any name.
    return {"kind": "given", "data": data, "dataset": dataset, "split": hub_name["split"] if hub_name else "validation"}


def write_card(
    directory: Path,
    task: Task,
    model: PreTrainedModel,
    model_source: ModelSource | SimpleNamespace,
    data_name: str,
    record: dict[str, Any],
    log: Path | None = None,
    choose_file_name: Callable[[str], str] = str,
) -> None:
    """`record` is the content of run.json. `choose_file_name` maps the card's or plot's name to an unused one."""
    base_model = None if model_source.pretrained_config is None else model_source.public_name
    result = record["result"]
    details = result.get("details", {})
    values = {name: f"{value:.4g}{format_interval(details, name)}" for name, value in result["metrics"].items()}
    data, dataset = _describe_data(data_name)
    # 0.2.0 did not record the validation data.
    validation, plot = record.get("validation", {"kind": "unknown"}), None
    if curves := read_curves(log) if log is not None and log.is_file() else {}:
        plot = choose_file_name(LOSS_PLOT_FILE)
        draw_curves(curves, result["best_step"], directory / plot, validation["kind"] == "training")
    if validation["kind"] == "held-out":
        validation = validation | {"data": data, "dataset": dataset, "split": "held-out"}
    results = [
        EvalResult(
            task.pipeline_tag,
            validation.get("dataset") or "custom",
            validation.get("data", data),
            name,
            round(value, 4),
            dataset_split=validation.get("split"),
        )
        for name, value in result["metrics"].items()
        if math.isfinite(value) and validation["kind"] != "training"
    ]
    metadata = {
        "base_model": base_model if model_source.is_on_hub else None,
        "datasets": dataset and [dataset],
        "metrics": list(result["metrics"]),
        "eval_results": results or None,
    }
    template_fields = {
        "data": _escape_markdown(data),
        "base_model": "random weights" if base_model is None else _escape_markdown(base_model),
        "recipe": _escape_markdown(Path(record.get("recipe") or "").name),
        "teacher": _escape_markdown(record.get("teacher", "")),
        "result": result,
        "duration": _format_duration(result["seconds"]),
        "hardware": _escape_markdown(result["hardware"]),
        "plot": plot,
        "validation_kind": validation["kind"],
        "validation_data": _escape_markdown(validation.get("data", "")),
        "results": _format_table({_escape_markdown(name): value for name, value in values.items()}),
        "tables": [(title, _format_rows(rows)) for title, rows in iter_tables(details)],
        "summary": _format_table({name: f"{count:,}" for name, count in record["summary"].items()}),
        "settings": _format_table({name: value for name, value in record["settings"].items() if value is not None}),
    }
    _render_card(task, model, metadata, template_fields).save(directory / choose_file_name(CARD_FILE))


def rewrite_card(folder: str | os.PathLike, data_name: str) -> None:
    """Regenerate a finished run's card from its run.json and log, which do not store `data_name`."""
    directory = Path(folder).expanduser()
    file = directory / "run.json"
    record = json.loads(file.read_bytes()) if file.is_file() else {}
    if "result" not in record:
        raise InputError(f"{directory} holds no finished run. Pass the directory that `train` wrote.")
    task, model, _ = load_task_model(directory, device="cpu")
    # run.json stores only the source's public name, which cannot be resolved again.
    source = SimpleNamespace(public_name=record["model"], is_on_hub="/" in record["model"])
    source.pretrained_config = None if record["model"] in TEXT_MODELS else model.config
    owned = {name for name, digest in record.get("digests", {}).items() if has_digest(directory, name, digest)}
    choose_file_name = partial(choose_name, directory=directory, owned_names=owned)
    with TemporaryDirectory(prefix=".", dir=directory) as temporary_name:
        temporary_directory = Path(temporary_name)
        log = directory / "metrics.jsonl"
        write_card(temporary_directory, task, model, source, data_name, record, log, choose_file_name)
        if "digests" in record:
            record["digests"] |= {path.name: compute_digest(path) for path in temporary_directory.iterdir()}
            (temporary_directory / file.name).write_text(json.dumps(record, indent=2) + "\n")
        for path in list(temporary_directory.iterdir()):
            path.replace(directory / path.name)


def build_minimal_card(task: Task | None, model: PreTrainedModel) -> str:
    """For a model whose training is not known."""
    return str(_render_card(task or BACKBONE_TASK, model, {}, {}))


def prepare_card_for_upload(card: str, repo_id: str) -> str:
    """The card with `repo_id` in its snippets."""
    return NAME_LINE_PATTERN.sub(f'name = "{repo_id}"', card)


def _render_card(
    task: Task | SimpleNamespace, model: PreTrainedModel, metadata: dict[str, Any], template_fields: dict[str, Any]
) -> ModelCard:
    config: Any = model.config
    title = f"{type(model).__name__} for {task.name}"
    has_labels = type(model).__name__.endswith("Classification") and config.num_labels > 1
    labels = [_escape_markdown(str(label)) for label in config.id2label.values()] if has_labels else []
    return ModelCard.from_template(
        ModelCardData(
            model_name=title,
            library_name="transformers",
            # `pipeline(model=repo_id)` runs this pipeline, and transformers has removed some of the Hub's.
            pipeline_tag=task.pipeline_tag if task.pipeline_tag in get_supported_tasks() else task.pipeline_name,
            tags=[MODEL_TAG, config.model_type, task.pipeline_tag],
            **metadata,
        ),
        template_str=TEMPLATE_PATH.read_text(encoding="utf-8"),
        title=title,
        labels=", ".join(labels[:MAX_LISTED_LABELS])
        + f" and {len(labels) - MAX_LISTED_LABELS} more" * (len(labels) > MAX_LISTED_LABELS),
        is_multi_label=config.problem_type == "multi_label_classification",
        name_line=NAME_LINE,
        usage=task.usage,
        auto_class=task.auto_class.__name__,
        preprocessor="Processor" if model.main_input_name == "pixel_values" else "Tokenizer",
        positions=getattr(config, "n_positions", None),
        **template_fields,
    )


def _describe_data(name: str) -> tuple[str, str | None]:
    """The data's name without local paths, and its id if it is a Hub dataset."""
    if hub_name := parse_hub_name(name):
        return hub_name.group(), hub_name["path"]
    # Two line-aligned files are SOURCE,TARGET, but a comma may also be part of a directory's name.
    parts = name.split(",")
    files = parts if all(map(os.path.isfile, parts)) else [name]
    paths = [Path(file) for file in files]
    names = [path.name if path != Path.home() else "" for path in paths]  # the home directory has the user's name
    return _collapse_whitespace(", ".join(name or "a directory" for name in names)), None


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} seconds"
    return f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _format_table(cells: Mapping[str, Any]) -> str:
    return "\n".join(f"| {name} | {_escape_markdown(str(value))} |" for name, value in cells.items())


def _format_rows(rows: list[list[str]]) -> str:
    header, *lines = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])


def _collapse_whitespace(text: str) -> str:
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def _escape_markdown(text: str) -> str:
    """User text must not be parsed as Markdown, HTML, a link or a formula."""
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", _collapse_whitespace(text))
