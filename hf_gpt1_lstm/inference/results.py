"""The lists and dicts that the public functions return. Each also displays in a notebook, and has `to_pandas`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from hf_gpt1_lstm.data.readers.images import is_plot
from hf_gpt1_lstm.data.readers.rows import merge_result
from hf_gpt1_lstm.data.writers import format_json_line
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.score_tables import flatten_scores
from hf_gpt1_lstm.inference.scores import Score
from hf_gpt1_lstm.utils import markup
from hf_gpt1_lstm.utils.report_tables import format_interval, iter_tables, split_report

if TYPE_CHECKING:
    from pandas import DataFrame

type Record = dict[str, Any]

MAX_DISPLAYED_ROWS, MAX_DISPLAYED_COLUMNS, MAX_CELL_CHARACTERS = 20, 30, 300


class Records[Item](list[Item]):
    """Without attributes it is pickled as a plain list, so that a saved result loads without this package."""

    def iter_rows(self) -> Iterable[Any]:
        """Records with scalar values. By default, the items."""
        return self

    def to_pandas(self) -> DataFrame:
        import pandas as pd

        return pd.DataFrame(list(self.iter_rows()))

    def render_items(self) -> Iterable[str]:
        return [render_table(self.to_pandas())]

    def _repr_html_(self) -> str:
        parts = list(self[:MAX_DISPLAYED_ROWS].render_items())
        if len(self) > MAX_DISPLAYED_ROWS:
            parts.append(markup.render_block("aside", f"The first {MAX_DISPLAYED_ROWS} of {len(self):,} results."))
        return str(markup.render_document(*parts))

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        records = list.__new__(type(self))  # a subclass may have another constructor
        records.extend(super().__getitem__(index))
        vars(records).update(vars(self))
        return records

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if vars(self) else (list, (), None, iter(self))


class ResultDict(dict[str, Any]):
    """It is pickled as a plain dict."""

    def __reduce__(self) -> tuple:
        return dict, (), None, None, iter(self.items())


# PyYAML rejects a subclass of list or dict that it has no representer for.
for representer in yaml.representer.SafeRepresenter, yaml.representer.Representer:
    representer.add_multi_representer(Records, yaml.representer.SafeRepresenter.represent_list)
    representer.add_multi_representer(ResultDict, yaml.representer.SafeRepresenter.represent_dict)


class Scores(Records[Score]):
    def iter_rows(self) -> Iterable[Record]:
        return flatten_scores(self)

    def render_items(self) -> Iterable[str]:
        if not any(score.spans for score in self):
            return super().render_items()
        return [markup.SURPRISAL_KEY, *map(markup.render_surprisals, self)]


class Predictions(Records[Record]):
    def iter_rows(self) -> Iterable[Record]:
        return map(flatten_prediction, self)

    def render_items(self) -> Iterable[str]:
        figures = list(map(_render_attention, self))
        if not any(figures):
            return super().render_items()
        answers = (markup.render_answer(str(record["prediction"])) for record in self)
        return map(markup.join_html, zip(answers, figures, strict=True))


class Alignment(ResultDict):
    """A prediction's attention weights over the `source` tokens or, for a caption, over an image."""

    load_image: Callable[[], np.ndarray] | None = None  # called only for display: all images would not fit in memory

    def render(self) -> markup.Html:
        if "source" in self:
            return markup.render_alignment(self["source"], self["target"], self["weights"])
        if not self["target"]:
            return markup.Html()
        image = np.ones((1, 1, 3))
        with suppress(InputError):  # the image's file may have been deleted since
            image = image if self.load_image is None else self.load_image()
        return markup.render_attention_maps(image, self["target"], self["weights"])

    def _repr_html_(self) -> str:
        return str(markup.render_document(self.render()))


class EvaluationReport(ResultDict):
    def to_pandas(self) -> DataFrame:
        """One row of metrics and their confidence intervals or, after `group_by`, one for each group."""
        groups = self.get("groups", {}).items()
        rows = [{"group": name} | _flatten_report(report) for name, report in groups] or [_flatten_report(self)]
        return Records(rows).to_pandas()

    def _repr_html_(self) -> str:
        import pandas as pd

        metrics, details = split_report(self)
        cells = [[name, _format_cell(value) + format_interval(details, name)] for name, value in metrics.items()]
        parts = [render_table(pd.DataFrame(cells, columns=["metric", "value"]))]
        for title, (header, *rows) in iter_tables(details):
            parts += markup.render_block("aside", title), render_table(pd.DataFrame(rows, columns=header))
        return str(markup.render_document(*parts))


def render_table(frame: DataFrame) -> markup.Html:
    table = frame.map(_format_cell).to_html(index=False, max_cols=MAX_DISPLAYED_COLUMNS, escape=True)
    return markup.render_block("table", markup.Html(table), style="overflow-x: auto; overflow-wrap: normal")


def _format_cell(value: object) -> str:
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if len(text) <= MAX_CELL_CHARACTERS else text[: MAX_CELL_CHARACTERS - 1] + "…"


def _render_attention(record: Record) -> markup.Html:
    """From `alignment`, or else from the file that `plots` wrote. An input column may have either name."""
    if isinstance(alignment := record.get("alignment"), Alignment):
        return alignment.render()
    if isinstance(path := record.get("plot"), str) and is_plot(Path(path)):
        return markup.render_image(Path(path).read_bytes(), "Attention weights")
    return markup.Html()


def _flatten_report(report: Mapping[str, Any]) -> Record:
    row, details = split_report(report)
    for name, (low, high) in details.get("confidence_intervals", {}).items():
        row |= {f"{name}_low": low, f"{name}_high": high}
    return row | {name: details[name] for name in details.keys() & {"row_count"}}


def flatten_prediction(record: Record) -> Record:
    """A record with scalar values: a column for each class, option or hypothesis, and joined labels or tags."""
    columns, expanded = dict(record), {}
    match record:
        case {"prediction": str() | list() as labels, "probabilities": dict(probabilities)}:
            del columns["probabilities"]
            expanded = {f"probability_{name}": value for name, value in probabilities.items()}
            if isinstance(labels, list):  # as JSON where a class name contains the delimiter
                columns["prediction"] = format_json_line(labels) if "|" in "".join(probabilities) else "|".join(labels)
        case {"prediction": list(tags), "tokens": list(tokens)}:
            columns |= {"prediction": " ".join(tags), "tokens": " ".join(tokens)}
        case {"prediction": int(prediction), "probabilities": list(probabilities)}:
            del columns["probabilities"]
            label_base = prediction - probabilities.index(max(probabilities))
            expanded = {f"probability_{index}": value for index, value in enumerate(probabilities, label_base)}
        case {"n_best": list(hypotheses)}:
            del columns["n_best"]
            for rank, hypothesis in enumerate(hypotheses, 1):
                expanded |= {f"{name}_{rank}": value for name, value in hypothesis.items()}
    return merge_result(columns, expanded)
