"""The entry point: it registers the commands, and turns errors into messages and exit codes."""

import io
import logging
import os
import sys
from contextlib import nullcontext
from typing import Annotated

from typer import Exit, Option, Typer

from hf_gpt1_lstm import __version__
from hf_gpt1_lstm.cli import IS_COMMAND_PROCESS
from hf_gpt1_lstm.cli.commands import (
    demo,
    evaluate,
    export,
    generate,
    init,
    inspect,
    predict,
    push,
    rescore,
    score,
    train,
)
from hf_gpt1_lstm.cli.display import escape_control_characters
from hf_gpt1_lstm.cli.startup import skip_interpreter_teardown
from hf_gpt1_lstm.errors import InputError, TrainingError
from hf_gpt1_lstm.utils.messages import IS_COMMAND_LINE

app = Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train, init, evaluate, predict, score, rescore, generate, inspect, push, export, demo):
    app.command()(command)


@app.callback(invoke_without_command=True)
def handle_global_options(
    show_version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Train and use GPT-1 and recurrent language models."""
    if show_version:
        print(f"hf-gpt1-lstm {__version__}")
        raise Exit


class EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record), keep="\n")


def main() -> None:
    with skip_interpreter_teardown() if IS_COMMAND_PROCESS else nullcontext():
        run_command()


def run_command() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # like input files, in any locale
    logger, handler = logging.getLogger("hf_gpt1_lstm"), logging.StreamHandler()
    handler.setFormatter(EscapingFormatter())
    logger.addHandler(handler)
    try:
        with IS_COMMAND_LINE.set(True):
            try:
                app(prog_name="gpt1-lstm")
            finally:
                sys.stdout.flush()
    except (InputError, TrainingError) as error:
        sys.exit(escape_control_characters(f"Error: {error}", keep="\n"))
    except OSError as error:
        # If standard output is the file that failed, Python would report it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"Error: {error}")  # `head` closes its pipe early
    finally:
        logger.removeHandler(handler)
