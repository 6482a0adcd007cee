"""Targets for child processes: a case of `run_cases` with an injected fault."""

import importlib
import itertools
import os
import resource
import signal
import sys
import threading
import types

import run_cases
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from hf_gpt1_lstm import InputError, TrainingError, api
from hf_gpt1_lstm.training import loop, run
from hf_gpt1_lstm.training.checkpoints import CheckpointManager
from hf_gpt1_lstm.training.loop import TrainingStep
from hf_gpt1_lstm.training.output_directory import OutputDirectory

# Imported here once, instead of in every fork.
for name in (
    "hf_gpt1_lstm.metrics.generation",
    "torch._dynamo",
    "matplotlib.figure",
    "matplotlib.backends.backend_agg",
    "transformers.models.resnet.modeling_resnet",
):
    importlib.import_module(name)
get_checkpoint_conversion_mapping("gpt2")  # the first call compiles a thousand patterns

# By phase: the function's owner and name, and its approximate number of file operations and seconds.
PHASES = {
    "start": (run, "_train_model", 12, 0.2),
    "step": (TrainingStep, "__call__", 0, 0.005),
    "checkpoint": (CheckpointManager, "_save_checkpoint", 40, 0.02),
    "final save": (run, "_save_best_model", 60, 0.1),
    "finalization": (OutputDirectory, "finalize_run", 50, 0.005),
}
FILE_OPERATIONS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"}
INTERRUPTED, FAILED, REJECTED = 3, 4, 5


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def inject_before_call(owner, name, call_index, action):
    """Run `action` before the call with the zero-based `call_index`."""
    original, calls = getattr(owner, name), itertools.count()

    def wrapper(*arguments):
        if next(calls) == call_index:
            action()
        return original(*arguments)

    setattr(owner, name, wrapper)


def train_and_kill(case, root, out, phase, call_index, fraction, use_timer):
    """Send SIGKILL after `fraction` of a phase's time or file operations, or at the latest when it ends."""
    owner, name, operations, seconds = PHASES[phase]
    original, calls, operation_counter = getattr(owner, name), itertools.count(), itertools.count()

    def count_operation(event, _):
        if event in FILE_OPERATIONS and next(operation_counter) >= fraction * operations:
            kill_process()

    def call_and_kill(*arguments):
        if next(calls) < call_index:
            return original(*arguments)
        if use_timer or not operations:
            sys.setswitchinterval(1e-4)
            threading.Timer(fraction * seconds, kill_process).start()
        else:
            sys.addaudithook(count_operation)
        original(*arguments)
        return kill_process()

    setattr(owner, name, call_and_kill)
    run_cases.train_case(case, root, out)


def train_and_report(case, root, out, message_path, **settings):
    try:
        run_cases.train_case(case, root, out, **settings)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (InputError, TrainingError) as error:
        message_path.write_text(str(error))
        sys.exit(REJECTED if isinstance(error, InputError) else FAILED)


def fill_disk():
    """The kernel then truncates any write beyond this size, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))


def train_on_full_disk(case, root, out, message_path):
    inject_before_call(TrainingStep, "__call__", 5, fill_disk)
    train_and_report(case, root, out, message_path)


def reject_run(rank):
    raise InputError(f"Rejected by {rank}.")


def train_as_rank(rank, port, fault, root, settings):
    """Without a launcher, which would terminate a blocked process and hide the deadlock."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    actions = {
        ("main dies", 0): kill_process,
        ("other dies", 1): kill_process,
        ("other receives SIGTERM", 1): lambda: os.kill(os.getpid(), signal.SIGTERM),
        ("disk is full", 0): fill_disk,
    }
    if (fault, rank) in actions:
        inject_before_call(TrainingStep, "__call__", 4, actions[fault, rank])
    if fault == "clocks differ":
        ticks = itertools.count(1000 * rank, 1 + 19 * rank)
        loop.time = types.SimpleNamespace(monotonic=lambda: next(ticks))
    if (fault, rank) == ("data differs", 1):
        original = run_cases.build_rows
        run_cases.build_rows = lambda *arguments: original(*arguments)[1:]
    if fault == "check fails":
        api.run_training = lambda *arguments, **_: run.run_training(*arguments[:6], lambda: reject_run(rank))
    train_and_report("lm", root, root / "out", root / f"message-{rank}", **settings)
