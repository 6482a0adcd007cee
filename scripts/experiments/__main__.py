"""Run a named experiment on public data, and print its result as JSON. The same command resumes it."""

import argparse
import json
import logging
import sys
from pathlib import Path

from hf_gpt1_lstm import InputError, TrainingError
from hf_gpt1_lstm.cli.commands import parse_assignments
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import tune_allocator

from .registry import EXPERIMENTS, VARIANTS
from .request import ExperimentConfig
from .stages import DEFAULT_OUTPUT_DIRECTORY, reproduce


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/reproduce", description=__doc__)
    parser.add_argument("name", nargs="?", metavar="NAME", help="leave it out to list the experiments")
    parser.add_argument("--data", type=Path, metavar="DIR", help="a directory with the public files anywhere inside it")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", default=DEFAULT_OUTPUT_DIRECTORY, help="has a directory a run"
    )
    parser.add_argument("--variant", choices=VARIANTS, help="an ablation of a GLUE experiment")
    parser.add_argument("--seed", type=int, metavar="N", default=TrainingConfig.seed)
    parser.add_argument("--model", help="a model to start from, with its defaults in place of the experiment's recipe")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="a setting, as for `gpt1-lstm train`")
    arguments = parser.parse_args(words)
    if arguments.name and arguments.data is None:
        parser.error("--data DIR is needed: the directory that holds the data sets")
    return arguments


def format_experiment_list() -> str:
    lines = ["Experiments:", *(f"  {name:<24}{item.title}" for name, item in EXPERIMENTS.items())]
    lines += ["", "Variants of the GLUE experiments:", *(f"  {name:<24}{v.title}" for name, v in VARIANTS.items())]
    return "\n".join(lines)


def main(words: list[str] | None = None) -> None:
    arguments = parse_arguments(words)
    if arguments.name is None:
        print(format_experiment_list())
        return
    out = arguments.out.expanduser()
    try:
        request = ExperimentConfig(
            arguments.name,
            arguments.variant,
            arguments.seed,
            arguments.model,
            parse_assignments("--set", arguments.set),
        )
        result = reproduce(request, arguments.data.expanduser(), out)
    except (InputError, TrainingError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)  # the run has said how to resume
    print(json.dumps(result, indent=2))
    print(f"The result is in {out / request.label}.", file=sys.stderr)


if __name__ == "__main__":
    tune_allocator()
    logging.getLogger("hf_gpt1_lstm").addHandler(logging.StreamHandler())
    main()
