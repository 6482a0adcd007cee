"""Whether the sides computed the same thing, and how far reduced precision strays."""

from collections.abc import Sequence

import numpy as np

from .harness import CheckError, Measurements

LOSS_TOLERANCE = 1e-3
LOGPROB_TOLERANCE = 0.02  # for a whole text


def check_equal_losses(measurements: Measurements) -> dict[str, str]:
    """Each side reports its loss on one batch, in fp32 without dropout."""
    losses = {name: result["loss"] for name, result in measurements.items()}
    if not np.ptp(list(losses.values())) <= LOSS_TOLERANCE:
        raise CheckError(f"the losses differ: {losses}")
    return {name: f"loss {loss:.4f}" for name, loss in losses.items()}


def format_logprob_error(name: str, logprobs: Sequence[float], exact: Sequence[float]) -> str:
    """The error in texts' log-probabilities, which only a side of reduced precision may have."""
    errors = np.abs(np.subtract(logprobs, exact))
    if not name.endswith(("bf16", "int8")) and not errors.max() <= LOGPROB_TOLERANCE:
        raise CheckError(f"a log-probability of {name} is off by {errors.max():.3g}")
    return f"error {errors.mean():.2g} mean, {errors.max():.2g} most"


def check_equal_logprobs(measurements: Measurements) -> dict[str, str]:
    exact = next(iter(measurements.values()))["logprobs"]
    return {name: format_logprob_error(name, result["logprobs"], exact) for name, result in measurements.items()}
