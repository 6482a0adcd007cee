"""Time every task through every interface, to show overheads and how time and memory grow with the data.

    python -m scripts.benchmarks.wide [TASK...] --rows 1 1000 100000 --words 10 200

The models are small and barely trained, and the text is synthetic. Each cell is a new process: the command's
includes Python's start and the imports, and the others' do not. `train` is one epoch, validation and saving.
"""

import argparse
import cProfile
import json
import multiprocessing
import os
import pstats
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from .worker import get_peak_memory

TASKS = ["lm", "classification", "entailment", "similarity", "multiple-choice", "tagging"]
TASKS += ["translation", "summarization", "captioning"]
ACTIONS = ("train", "evaluate", "predict", "score", "generate")
INTERFACES = ("command", "python", "pipeline", "trainer")


def run_command(arguments: list[str]) -> None:
    sys.argv = ["gpt1-lstm", *arguments]
    try:
        runpy.run_module("hf_gpt1_lstm", run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise RuntimeError(f"The command ended with status {end.code}.") from None


def measure(workload: Callable[[], object], log: Path, profile: Path | None) -> dict[str, float]:
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if profile is None:
        workload()
    else:
        with cProfile.Profile() as profiler:
            workload()
        with profile.open("w") as file:
            pstats.Stats(profiler, stream=file).sort_stats("tottime").print_stats(15).sort_stats("cumtime").print_stats(
                60
            )
    return {"cpu": time.process_time(), "memory": get_peak_memory()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--actions", nargs="+", choices=ACTIONS, default=ACTIONS)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--family", choices=("lstm", "gpt1"), default="lstm", help="of the tasks that have both")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 1000, 10_000], help="for `generate`, tokens")
    parser.add_argument("--words", nargs="+", type=int, default=[10, 100], help="in an average row")
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall", help="cpu, on a machine that is shared")
    parser.add_argument("--profiles", type=Path, help="a directory for each cell's profile; profiling slows the cell")
    parser.add_argument("--output", type=Path, help="a file to add the cells to, as JSON lines")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"There is no task {min(unknown)}. Choose from: {', '.join(TASKS)}.")
    return arguments


def run_cell(
    cell: dict[str, Any], workload: Callable[[], object], temporary_directory: Path, arguments: argparse.Namespace
) -> str:
    context: Any = multiprocessing.get_context("spawn" if cell["interface"] == "command" else "forkserver")
    profile = arguments.profiles and arguments.profiles / ("-".join(map(str, cell.values())) + ".txt")
    started = time.perf_counter()
    with ProcessPoolExecutor(1, context) as process:
        try:
            result = process.submit(measure, workload, temporary_directory / "log", profile).result()
        except Exception as error:  # a finding too
            print(f"{cell}: {error!r}\n{(temporary_directory / 'log').read_text()[-300:]}", file=sys.stderr)
            return "failed"
        result["wall"] = time.perf_counter() - started
    if arguments.output:
        with arguments.output.open("a") as file:
            print(json.dumps(cell | result), file=file)
    return f"{result[arguments.clock]:.2f} s, {result['memory'] / 1e6:,.0f} MB"


def main() -> None:
    arguments = parse_arguments()
    if arguments.profiles:
        arguments.profiles.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["HF_ASSETS_CACHE"] = str(Path(directory, "assets"))  # image features stay out of the user's cache
        from . import wide_cases  # not above, since a command's process imports this module

        multiprocessing.set_forkserver_preload(wide_cases.PRELOADED)
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            process.submit(int).result()  # waits for those imports
        sizes = " | ".join(f"{rows:,} rows" for rows in arguments.rows)
        print(f"| Task | Action | Interface | Words | {sizes} |\n" + "|---" * (4 + len(arguments.rows)) + "|")
        for task, words in product(arguments.tasks or TASKS, arguments.words):
            case = wide_cases.Case(task, arguments.family, words, Path(directory))
            for action, interface in product(arguments.actions, arguments.interfaces):
                if not case.supports(action, interface):
                    continue
                cells = []
                for rows in arguments.rows:
                    case.prepare(action, rows)
                    workload: Callable[[], object] = partial(getattr(case, interface), action, rows)
                    workload = partial(run_command, case.command(action, rows)) if interface == "command" else workload
                    cell = {"task": task, "action": action, "interface": interface, "words": words, "rows": rows}
                    cells.append(run_cell(cell, workload, Path(directory), arguments))
                print(f"| {task} | {action} | {interface} | {words} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
