"""Running an experiment. Each stage leaves its mark in the run's directory, and a finished stage is skipped.

request.json    the settings, and the data's digests
data/           splits that were cut from the public files
start/          a variant's starting model, until training ends
model/          what `train` writes
LABEL.md        the model card, beside its plot
result.json     written last
"""

import json
import shutil
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hf_gpt1_lstm import InputError, __version__, evaluate, train
from hf_gpt1_lstm.loading.model_source import RELEASED_GPT1
from hf_gpt1_lstm.utils.devices import describe_device, select_device
from hf_gpt1_lstm.utils.report_tables import split_report

from . import zero_shot
from .card import write_card
from .model_variants import create_model_variant
from .public_files import REQUEST_FILE, compute_digest, find_public_files
from .reading_studies import STUDIES
from .request import ExperimentConfig
from .splits import prepare

Record = dict[str, Any]

DEFAULT_OUTPUT_DIRECTORY = Path(__file__).parents[2] / "runs" / "experiments"


def reproduce(request: ExperimentConfig, data: Path, out: Path) -> Record:
    experiment, directory = request.experiment, out / request.label
    paths = find_public_files(experiment, data)
    digests = {name: compute_digest(path) for name, path in paths.items()}
    _validate_run_directory(directory, {"settings": request.settings, "columns": experiment.columns, "sha256": digests})
    if stored := read_record(directory / "result.json"):
        return stored

    result: Record = {
        "experiment": request.name,
        "title": experiment.title,
        "variant": request.variant_name,
        "overrides": request.overrides,
        "command": request.command,
        "published": request.published,
    }
    splits = prepare(experiment, paths, directory / "data")
    if experiment.questions:
        result |= _evaluate_zero_shot(request, zero_shot.READERS[experiment.questions](Path(splits["test"])))
    elif experiment.study:
        started, metrics = time.perf_counter(), STUDIES[experiment.study](request.model or RELEASED_GPT1, splits)
        result |= {"model": request.public_model or RELEASED_GPT1, "seed": None, "metrics": metrics}
        result["evaluation"] = _describe_cost(started, None)
    else:
        result |= _train(request, splits, directory) | _test(request, splits["test"], directory / "model")
        write_card(directory / "model", result, directory / f"{request.label}.md")
    result["versions"] = {"hf-gpt1-lstm": __version__} | {name: version(name) for name in ("torch", "transformers")}
    result["sha256"] = digests
    write_record(directory / "result.json", result)
    return result


def _validate_run_directory(directory: Path, expected: Record) -> None:
    """Finished work is never passed off as that of other data or settings. `train` checks unfinished work itself."""
    if not (directory / "result.json").exists() and not _is_trained(directory):
        directory.mkdir(parents=True, exist_ok=True)
        write_record(directory / REQUEST_FILE, expected)
    elif read_record(directory / REQUEST_FILE) != expected:
        raise InputError(
            f"{directory} holds a finished run on other data or settings, which its {REQUEST_FILE} lists. "
            "Move it away, or choose another --out."
        )


def _is_trained(directory: Path) -> bool:
    return "result" in read_record(directory / "model" / "run.json")


def _train(request: ExperimentConfig, splits: dict[str, str], directory: Path) -> Record:
    experiment, variant = request.experiment, request.variant
    if experiment.task and not _is_trained(directory):
        start = create_model_variant(variant.copy, directory / "start", request.seed) if variant.copy else variant.model
        data, valid, columns = splits["train"], splits.get("valid"), experiment.columns or None
        train(
            experiment.task,
            data,
            directory / "model",
            valid,
            request.model or start,
            recipe=request.recipe,
            columns=columns,
            **request.settings,
        )
    shutil.rmtree(directory / "start", ignore_errors=True)
    run = read_record(directory / "model" / "run.json")
    training = dict(run["result"], counts=run["summary"])
    training["validation"] = training.pop("metrics")
    return {"model": run["model"], "seed": request.seed, "training": training}


def _test(request: ExperimentConfig, data: str, model: Path) -> Record:
    started, device = time.perf_counter(), request.overrides.get("device")
    report = evaluate(model, data, columns=request.experiment.columns or None, device=device)
    return {"metrics": split_report(report)[0], "evaluation": _describe_cost(started, device)}


def _evaluate_zero_shot(request: ExperimentConfig, questions: list[zero_shot.Question]) -> Record:
    started = time.perf_counter()
    metrics = {"accuracy": zero_shot.accuracy(request.model or RELEASED_GPT1, questions)}
    evaluation = _describe_cost(started, None) | {"questions": len(questions)}
    return {"model": request.public_model or RELEASED_GPT1, "seed": None, "metrics": metrics, "evaluation": evaluation}


def _describe_cost(started: float, device: str | None) -> Record:
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "hardware": f"{describe_device(select_device(device))}, fp32",
    }


def read_record(path: Path) -> Record:
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_record(path: Path, record: Record) -> None:
    """Whole or not at all."""
    temporary_path = path.with_suffix(".draft")
    temporary_path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    temporary_path.replace(path)
