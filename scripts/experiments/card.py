"""A run's model card, with the test result added."""

import math
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard

from hf_gpt1_lstm.hub.cards import CARD_FILE
from hf_gpt1_lstm.plots.loss_curves import LOSS_PLOT_FILE


def write_card(model: Path, result: dict[str, Any], path: Path) -> None:
    """The plot takes the card's name, so that several cards can lie in one directory."""
    card = ModelCard.load(model / CARD_FILE)
    card.data.eval_results = [
        *(card.data.eval_results or ()),
        *(
            EvalResult(card.data.pipeline_tag, "custom", result["title"], name, round(value, 4), dataset_split="test")
            for name, value in result["metrics"].items()
            if math.isfinite(value)
        ),
    ]
    card.text = card.text.replace(
        "\n## Results\n", f"\n{_format_results_section(result)}\n\n## Validation results\n", 1
    )
    if (model / LOSS_PLOT_FILE).exists():
        plot = path.with_name(path.stem + Path(LOSS_PLOT_FILE).suffix)
        shutil.copyfile(model / LOSS_PLOT_FILE, plot)
        card.text = card.text.replace(f"]({LOSS_PLOT_FILE})", f"]({plot.name})")
    card.save(path)


def _format_results_section(result: dict[str, Any]) -> str:
    published = result["published"] or {}
    lines = ["## Test results", "", f"{result['title']}. This data neither trained the model nor chose its checkpoint."]
    lines += ["", "| Metric | Value | Published |", "|---|---|---|"]
    lines += [f"| {name} | {value:.4g} | {published.get(name, '')} |" for name, value in result["metrics"].items()]
    lines += ["", f"The published figure is from {published['by']}."] if published else []
    return "\n".join([*lines, "", "To repeat the run:", "", f"    {' '.join(result['command'].splitlines())}"])
