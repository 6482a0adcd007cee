"""Time this project and its peers side by side, and write the tables and the chart of docs/performance.md.

    python -m scripts.benchmarks [ROW...] --data DIR

DIR holds rocstories/, glue/MRPC/, glue/SST-2/, ptb/, multi30k/ and librispeech-nbest/, with their files' usual names,
gzipped or not.
Each row is stored as it ends. With no ROW, those that are not stored yet are run. A peer that is not installed is
left out. Joey NMT 2.3 pins old libraries, so it needs an environment of its own, with importlib_metadata<9.
"""

import argparse
import json
import sys
import tempfile
import time
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from transformers.utils import logging

from hf_gpt1_lstm.training_config import merge_settings
from hf_gpt1_lstm.utils.devices import describe_device, select_device

from . import report
from .context import BenchmarkContext
from .harness import ROOT, measure, summarize_case
from .registry import ROWS
from .synthetic import build_tiny_context
from .worker import CLOCKS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path)
    source.add_argument("--tiny", action="store_true", help="try the rows on synthetic data and tiny models")
    source.add_argument("--report", action="store_true", help="only write the tables and the chart again")
    parser.add_argument("--docs", type=Path, help="the directory of benchmarks.json, performance.md and images/")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits one thread of a busy machine")
    parser.add_argument("--model", help="GPT-1's directory or Hub id")
    parser.add_argument("--repeats", type=int, help=f"timed turns of each side ({BenchmarkContext.repeats})")
    parser.add_argument("--stories", type=int, help=f"for zero-shot ({BenchmarkContext.stories})")
    for name in ("ptb", "translation"):
        parser.add_argument(f"--{name}", action="append", metavar="KEY=VALUE", help="a setting of our run in that row")
    parser.add_argument("--joey-python", help="the Python of Joey NMT's environment")
    parser.add_argument("--joey-minutes", type=float, help=f"its training time ({BenchmarkContext.joey_minutes})")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"There is no row {min(unknown)}. Choose from: {', '.join(ROWS)}.")
    return arguments


def build_context(arguments: argparse.Namespace, temporary_directory: Path) -> BenchmarkContext:
    names = ("device", "repeats", "stories", "joey_python", "joey_minutes")
    options: dict[str, Any] = {name: value for name in names if (value := getattr(arguments, name))}
    if arguments.tiny:
        return build_tiny_context(temporary_directory, **options)
    context = BenchmarkContext(
        arguments.data.resolve(),
        temporary_directory,
        ROOT / "runs/benchmarks",
        arguments.model or BenchmarkContext.model,
        **options,
    )
    for name in ("ptb", "translation"):
        overrides = dict(setting.split("=", 1) for setting in getattr(arguments, name) or ())
        setattr(
            context,
            name,
            {key: v for key, v in merge_settings(getattr(context, name), overrides).items() if v is not None},
        )
    return context


def hardware(device: str) -> str:
    versions = {package.name.lower(): package.version for package in distributions()}
    libraries = [name for name in ("torch", "transformers", "ctranslate2", "minicons") if name in versions]
    return (
        f"{describe_device(select_device(device))}, with {', '.join(f'{name} {versions[name]}' for name in libraries)}"
    )


def main() -> None:
    arguments = parse_arguments()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary_directory:
        docs = arguments.docs or (Path(temporary_directory) if arguments.tiny else ROOT / "docs")
        docs.mkdir(parents=True, exist_ok=True)
        store = docs / "benchmarks.json"
        results = json.loads(store.read_text(encoding="utf-8")) if store.exists() else {}
        names = [] if arguments.report else arguments.rows or [name for name in ROWS if name not in results]
        failed = []
        if names:
            print(f"At full size on two cores, about {sum(ROWS[name][0] for name in names):.0f} minutes.", flush=True)
            context = build_context(arguments, Path(temporary_directory))
        for name in names:
            started = time.monotonic()
            try:
                row = ROWS[name][1](context)
                result = summarize_case(row, measure(row.sides, context.device, arguments.clock))
                result["hardware"] = hardware(context.device) + ", in processor time" * (arguments.clock == "cpu")
            except (RuntimeError, FileNotFoundError) as error:  # the other rows can still run
                print(f"{name} failed: {error}", file=sys.stderr)
                failed.append(name)
                continue
            failed += [name] if result["problem"] else []
            results = {key: stored for key in ROWS if (stored := (results | {name: result}).get(key))}
            store.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
            print(f"\n{report.markdown({name: result}, results.get('limits'))}\n")
            print(f"{name} took {time.monotonic() - started:.0f} s.", flush=True)
        report.draw_chart(results, docs / "images/performance.png")
        if not report.write_tables(results, docs / "performance.md") and not arguments.tiny:
            print(f"For the tables, put {report.START} and {report.END} in {docs / 'performance.md'}.")
    if failed:
        sys.exit(f"These rows failed, or their checks did: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
