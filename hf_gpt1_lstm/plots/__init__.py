"""Figures. matplotlib is imported only when one is drawn."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_gpt1_lstm.utils.files import write_atomically
from hf_gpt1_lstm.utils.global_state import suppress_warnings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Labels come from users' data, so `$` must not start a formula.
PLAIN_TEXT_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "text.usetex": False}


@contextmanager
def create_figure(path: Path, size: tuple[float, float], style: dict[str, Any], **metadata: Any) -> Iterator[Figure]:
    """Yield a figure of `size` inches, then save it atomically. `style` holds matplotlib's `rcParams`."""
    # This also holds the global state lock, which `rc_context` needs.
    with suppress_warnings():
        import matplotlib.figure

        with matplotlib.rc_context(PLAIN_TEXT_STYLE | style), write_atomically(path) as temporary_path:
            figure = matplotlib.figure.Figure(figsize=size)
            yield figure
            figure.savefig(temporary_path, format=path.suffix[1:], metadata=metadata)
