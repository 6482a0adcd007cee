"""Running a row: each side in a long-lived process of its own, taking turns."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_gpt1_lstm.utils.devices import ALLOCATOR_ENVIRONMENT

from .worker import Timer

ROOT = Path(__file__).parents[2]
SETTLE_SECONDS = 0.25  # OpenMP's threads spin for up to 0.2 s after their last job

Measurements = dict[str, dict[str, Any]]  # for each side, what it reported, with its timed turns under "seconds"


class CheckError(Exception):
    """The sides did not compute the same thing, so their times cannot be compared."""


@dataclass(frozen=True)
class Side:
    name: str  # ours start with "ours"
    workload: Callable[[Timer], None]
    precision: str = "fp32"
    tuned: bool = False  # whether a peer gets `ALLOCATOR_ENVIRONMENT`, as ours always does
    python: str = sys.executable
    scale: float = 1.0  # multiplies its seconds, where a turn is a sample of a long run
    rate: tuple[float, str] | None = None  # the amount of work in a turn and the unit of its rate, if not the row's

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("ours")


@dataclass(frozen=True)
class Row:
    title: str
    sides: Sequence[Side]  # the first is the reference of the check
    check: Callable[[Measurements], dict[str, str]]  # what to show for each side; raises `CheckError`
    ratios: Sequence[tuple[str, str, float | None]] = ()  # our side, a peer, and the ratio aimed at
    rate: tuple[float, str] | None = None  # without one, seconds are shown
    # The least that a turn must do, in phases of (floating-point operations, weights read from memory).
    demand: Sequence[tuple[float, float]] = ()


def measure(sides: Sequence[Side], device: str, clock: str = "wall") -> Measurements:
    measurements: Measurements = {side.name: {"seconds": []} for side in sides}
    with ExitStack() as stack:
        running = [(side, *stack.enter_context(_process(side, device, clock))) for side in sides]
        while running:
            for entry in list(running):
                side, process, log = entry
                if "memory" in measurements[side.name]:  # the first turn needs no signal
                    time.sleep(SETTLE_SECONDS)
                    process.stdin.write(b"\n")
                    process.stdin.flush()
                try:
                    message = pickle.load(process.stdout)
                except EOFError:
                    if process.wait():
                        tail = log.read_text(errors="replace")[-3000:]
                        raise RuntimeError(f"{side.name} ended with status {process.returncode}:\n{tail}") from None
                    running.remove(entry)
                    continue
                if message["has_our_package"] and not side.is_ours:
                    raise RuntimeError(f"{side.name} imported hf_gpt1_lstm, so it is not an independent peer.")
                collect_message(measurements[side.name], message)
    return measurements


def collect_message(result: dict[str, Any], message: dict[str, Any]) -> None:
    result["seconds"] += [message.pop("lap")] if "lap" in message else []
    result |= message


@contextmanager
def _process(side: Side, device: str, clock: str) -> Iterator[tuple[Any, Path]]:
    environment = {name: value for name, value in os.environ.items() if name not in ALLOCATOR_ENVIRONMENT}
    environment |= ALLOCATOR_ENVIRONMENT if side.tuned or side.is_ours else {}
    with tempfile.TemporaryDirectory() as directory:
        order, log = Path(directory, "order"), Path(directory, "log")
        order.write_bytes(pickle.dumps((side.workload, device, clock)))
        command = [side.python, "-m", f"{__package__}.worker", str(order)]
        with log.open("wb") as errors:
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, cwd=ROOT, env=environment)
        with process:
            try:
                yield process, log
            finally:
                process.kill()


def summarize_case(row: Row, measurements: Measurements) -> dict[str, Any]:
    """What is stored of a row."""
    try:
        notes, problem = row.check(measurements), None
    except CheckError as error:
        notes, problem = {}, str(error)
    sides = {
        side.name: {
            "seconds": [float(f"{seconds * side.scale:.4g}") for seconds in measurements[side.name]["seconds"]],
            "memory": measurements[side.name].get("gpu_memory") or measurements[side.name]["memory"],
            "precision": side.precision,
            "rate": side.rate or row.rate,
            "setting": measurements[side.name].get("setting"),
            "check": notes.get(side.name),
        }
        for side in row.sides
    }
    ratios = [ratio for ratio in row.ratios if ratio[0] in sides and ratio[1] in sides]
    return {"title": row.title, "problem": problem, "ratios": ratios, "demand": row.demand, "sides": sides}
