"""Print a Markdown table of our test results beside those of the baselines. Finished runs are reused."""

import argparse
import logging
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hf_gpt1_lstm import InputError, TrainingError, evaluate
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.loading.model_source import RELEASED_GPT1
from hf_gpt1_lstm.loading.pretrained import DataFormat
from hf_gpt1_lstm.tasks.base import compute_json_digest
from hf_gpt1_lstm.tasks.registry import get_task
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import tune_allocator
from hf_gpt1_lstm.utils.messages import suggest_name

from . import baselines
from .public_files import REQUEST_FILE, compute_digest, find_public_files
from .registry import EXPERIMENTS, Experiment
from .request import ExperimentConfig
from .splits import prepare
from .stages import DEFAULT_OUTPUT_DIRECTORY, Record, read_record, reproduce, write_record

COMPARED_EXPERIMENTS = {name: experiment for name, experiment in EXPERIMENTS.items() if experiment.metric}
COLUMN_TITLES = {"lstm": "From scratch", RELEASED_GPT1: "From GPT-1"}


@dataclass(frozen=True)
class Measurement:
    value: float  # of the experiment's metric
    seconds: float  # of training


type TableRow = dict[str, list[Measurement]]  # a baseline or a model -> one measurement for each run


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(COMPARED_EXPERIMENTS)}")
    parser.add_argument("--data", type=Path, metavar="DIR", required=True, help="as for scripts/reproduce")
    parser.add_argument("--out", type=Path, metavar="DIR", default=DEFAULT_OUTPUT_DIRECTORY, help="the same")
    models_help = "the models to start from: by default lstm and, on English, the released GPT-1"
    parser.add_argument("--models", nargs="*", metavar="MODEL", default=list(COLUMN_TITLES), help=models_help)
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", default=[TrainingConfig.seed])
    trained_help = "a finished run of `train` on that experiment's data, which replaces the runs from its model"
    parser.add_argument("--trained", action="append", metavar="NAME=DIR", default=[], help=trained_help)
    return parser.parse_args(words)


def parse_trained_models(assignments: list[str], names: list[str]) -> dict[str, list[Path]]:
    directories = defaultdict(list)
    for name, _, value in (assignment.partition("=") for assignment in assignments):
        if name not in names:
            raise InputError(f"--trained must be NAME=DIR, where NAME is one of {', '.join(names)}, not {name!r}.")
        if "result" not in read_record((directory := Path(value).expanduser()) / "run.json"):
            raise InputError(f"--trained {name}={value} is not the output directory of a finished run of `train`.")
        directories[name].append(directory)
    return directories


def measure_experiment(
    name: str, data: Path, out: Path, models: list[str], seeds: list[int], trained_models: list[Path]
) -> TableRow:
    experiment, directory = EXPERIMENTS[name], out / f"{name}_comparison"
    paths = find_public_files(experiment, data)
    request = {"columns": experiment.columns, "sha256": {file: compute_digest(path) for file, path in paths.items()}}
    directory.mkdir(parents=True, exist_ok=True)
    write_record(directory / REQUEST_FILE, request)
    splits = prepare(experiment, paths, directory / "data")

    def measure_once(key: object, measure: Callable[[], Record]) -> Record:
        """Cache the result of `measure` under `key` and the data's digests."""
        if not (path := directory / f"{compute_json_digest([key, request])[:16]}.json").exists():
            write_record(path, measure())
        return read_record(path)

    row: TableRow = defaultdict(list)
    for baseline in baselines.list_baselines(experiment):
        result = measure_once(baseline, partial(_run_baseline, baseline, experiment, splits))
        row[baseline].append(Measurement(result["value"], result["seconds"]))
    for model_directory in trained_models:
        run = read_record(model_directory / "run.json")
        measure = partial(evaluate, model_directory, splits["test"], columns=experiment.columns or None)
        metrics = measure_once([run, *map(compute_digest, sorted(model_directory.glob("*.safetensors")))], measure)
        column = f"{run['model']}, distilled" if run.get("teacher") else run["model"]
        row[column].append(Measurement(metrics[str(experiment.metric)], run["result"]["seconds"]))
    for model in models:
        if model not in row and (experiment.is_english or model != RELEASED_GPT1):
            for seed in dict.fromkeys(seeds):
                result = reproduce(ExperimentConfig(name, seed=seed, model=model), data, out)
                row[model].append(Measurement(result["metrics"][experiment.metric], result["training"]["seconds"]))
    return row


def _run_baseline(name: str, experiment: Experiment, splits: dict[str, str]) -> Record:
    task, data_format = get_task(str(experiment.task)), DataFormat(problem_type=None)  # inferred from the labels
    train, test = (
        task.load_examples(DataSource(splits[split], experiment.columns or None), split, data_format, None)
        for split in ("train", "test")
    )
    started = time.perf_counter()
    predictions = baselines.BASELINES[name](experiment, train, test)
    seconds = time.perf_counter() - started
    return {"baseline": name, "value": baselines.score_predictions(experiment, predictions, test), "seconds": seconds}


def format_table(rows: dict[str, TableRow]) -> str:
    """A cell has the mean metric, then the mean training time and the number of runs."""
    present = dict.fromkeys(column for row in rows.values() for column in row)
    columns = [
        column for column in dict.fromkeys([*baselines.BASELINES, *COLUMN_TITLES, *present]) if column in present
    ]
    lines = [["Data", "Metric", *(COLUMN_TITLES.get(column, column) for column in columns)]]
    lines.append(["---"] * len(lines[0]))
    for name, row in rows.items():
        lines.append([f"`{name}`", str(EXPERIMENTS[name].metric), *(_format_cell(row.get(key)) for key in columns)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _format_cell(runs: list[Measurement] | None) -> str:
    if not runs:
        return ""
    value, seconds = statistics.fmean(run.value for run in runs), statistics.fmean(run.seconds for run in runs)
    return f"{value:.3f} ({seconds:,.0f} s{f', {len(runs)} runs' if len(runs) > 1 else ''})"


def main(words: list[str] | None = None) -> None:
    arguments = parse_arguments(words)
    names, data, out = arguments.names or [*COMPARED_EXPERIMENTS], arguments.data.expanduser(), arguments.out
    try:
        for name in names:  # before the first run, which may take hours
            if name not in COMPARED_EXPERIMENTS:
                raise InputError(f"There is no comparison {name!r}. {suggest_name(name, COMPARED_EXPERIMENTS)}")
            find_public_files(EXPERIMENTS[name], data)
        trained = parse_trained_models(arguments.trained, names)
        rows = {
            name: measure_experiment(name, data, out.expanduser(), arguments.models, arguments.seeds, trained[name])
            for name in names
        }
    except (InputError, TrainingError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)  # the run has said how to resume
    print(format_table(rows))


if __name__ == "__main__":
    tune_allocator()
    logging.getLogger("hf_gpt1_lstm").addHandler(logging.StreamHandler())
    main()
