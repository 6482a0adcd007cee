"""The process that one side lives in. It imports nothing that the side does not ask for."""

import os
import pickle
import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

Choice = TypeVar("Choice")
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


class Timer:
    """A side's work is a series of turns. It ends each by calling `pause` or `lap`, which wait for its next.

    The first turn is for setting up, and all sides take it at once. Later ones have the machine to themselves.
    Keyword arguments are findings, such as a loss, for the row's check.
    """

    def __init__(self, send_message: Callable[[dict[str, Any]], None], device: str, clock: str = "wall") -> None:
        self.send_message, self.device, self.get_time = send_message, device, CLOCKS[clock]
        self.started = self.get_time()

    def pause(self, **measurements: Any) -> None:
        """End a turn whose time does not count."""
        self.send_message(
            {"memory": get_peak_memory(), "has_our_package": "hf_gpt1_lstm" in sys.modules} | measurements
        )
        self.started = self.get_time()

    def lap(self, **measurements: Any) -> None:
        """End a timed turn."""
        if self.device == "cuda" and "torch" in sys.modules:
            sys.modules["torch"].cuda.synchronize()
            measurements["gpu_memory"] = sys.modules["torch"].cuda.max_memory_allocated()
        self.pause(lap=self.get_time() - self.started, **measurements)

    def repeat(self, workload: Callable[[], object], times: int) -> None:
        for _ in range(times):
            workload()
            self.lap()

    def select_fastest(
        self, choices: Iterable[Choice], build_workload: Callable[[Choice], Callable[[], object]]
    ) -> Choice:
        """A peer's best setting."""

        def measure_seconds(choice: Choice) -> float:
            workload, started = build_workload(choice), self.get_time()
            workload()
            return self.get_time() - started

        return min(choices, key=measure_seconds)


def get_peak_memory() -> int:
    """In bytes. On Linux `getrusage` would start from the parent's peak."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print

    def send_message(message: dict[str, Any]) -> None:
        pickle.dump(message, pipe)
        pipe.flush()
        if not sys.stdin.buffer.read(1):
            sys.exit()  # the harness has gone

    workload, device, clock = pickle.loads(Path(sys.argv[1]).read_bytes())
    workload(Timer(send_message, device, clock))


if __name__ == "__main__":
    main()
