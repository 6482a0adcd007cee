"""The machine's limits, which the other rows are held against."""

from functools import partial

from ..context import BenchmarkContext
from ..harness import Row, Side
from ..sides.machine import COLUMNS, INNER, ROWS, probe


def limits(context: BenchmarkContext) -> Row:
    numbers, calls = context.select_size(2**27, 2**12), context.select_size(10, 1)  # half a gigabyte, as GPT-1 has
    products, reads = (calls * 2 * ROWS * INNER * COLUMNS / 1e9, "GFLOP/s"), (calls * 4 * numbers / 1e9, "GB/s")
    sides = [
        Side(
            kind,
            partial(probe, kind=kind, numbers=numbers, calls=calls, repeats=context.repeats),
            kind.split(",")[0],
            tuned=True,
            rate=reads if kind.startswith("memory") else products,
        )
        for kind in ("fp32", "fp32, as a convolution", "bf16", "int8", "memory", "memory, summed")
        if kind != "bf16" or context.fast_precision == "bf16"
    ]
    return Row(f"a {ROWS} × {INNER} × {COLUMNS} product, and reading {4 * numbers / 1e6:.0f} MB", sides, lambda _: {})
