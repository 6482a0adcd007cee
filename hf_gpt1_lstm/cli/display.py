"""A command's output: formatted for a terminal, a pipe or a file, and never written over a user's file."""

import hashlib
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from hf_gpt1_lstm.cli import api
from hf_gpt1_lstm.errors import InputError

type Record = dict[str, Any]

RESULT_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".gz", ".npz")
# The color of a word whose surprisal is below this many bits.
SURPRISAL_COLORS = {4: "green", 8: "default", 12: "yellow", 16: "dark_orange", float("inf"): "bold red"}
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
PLAIN_TEXT_KEYS = ("prediction", "choice", "image", "plot", "file")


def iterate_lazily(compute: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """Call `compute` at the first `next`, so that an invalid --output is rejected before the computation."""
    yield from compute()


def print_json(record: Record) -> None:
    print(api.format_json_line(record))


def escape_control_characters(text: str, keep: str = "") -> str:
    """Text from a file or a model must not send escape sequences to the terminal."""
    return CONTROL_CHARACTER.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def format_cell(value: object) -> str:
    return escape_control_characters(f"{value:.4f}" if isinstance(value, float) else str(value))


def show_metrics(report: Record, as_json: bool, with_tables: bool = True) -> None:
    if as_json:
        print_json(report)
        return
    metrics, details = api.split_report(report)
    width = max(11, *(cell_len(format_cell(name)) for name in metrics))
    for name, value in metrics.items():
        name_cell = format_cell(name)
        print(
            f"{name_cell}{' ' * (width - cell_len(name_cell))} {format_cell(value)}{api.format_interval(details, name)}"
        )
    for title, rows in api.iter_tables(details) if with_tables else ():
        print(f"\n{title}")
        _show_table([list(map(format_cell, row)) for row in rows])


def _show_table(rows: list[list[str]]) -> None:
    """Columns of numbers are right-aligned. A Chinese character takes two terminal cells."""
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        width, is_numeric = (
            max(map(cell_len, column)),
            index and all(cell.lstrip("-")[:1].isdigit() for cell in column[1:]),
        )
        paddings = (" " * (width - cell_len(cell)) for cell in column)
        columns.append([pad + cell if is_numeric else cell + pad for cell, pad in zip(column, paddings, strict=True)])
    for row in zip(*columns, strict=True):
        print("  ".join(row).rstrip())


def show_predictions(records: Iterable[Record], as_json: bool, output: Path | None) -> None:
    if output is not None:
        api.write_records(map(api.flatten_prediction, records) if api.is_table_path(output) else records, output)
        return
    for record in records:
        if as_json:
            print_json(record)
        elif "n_best" in record:
            for hypothesis in record["n_best"]:
                print(format_cell(hypothesis["score"]), format_cell(hypothesis["text"]), sep="\t")
            print()
        else:
            cells = api.flatten_prediction(record)
            print(*(format_cell(cells[key]) for key in PLAIN_TEXT_KEYS if key in cells), sep="\t")


def show_inspection(inspection: api.Inspection) -> None:
    """A row for each token, with a summary of the last layer. The arrays' shapes go to standard error."""
    arrays = inspection.get_arrays()
    for name, layers in arrays.items():
        print(f"{name}: layers {min(layers)} to {max(layers)}, the last {layers[max(layers)].shape}", file=sys.stderr)
    print("Each token's means in the last layer. Add --plots, --output or --json for the arrays.", file=sys.stderr)
    columns: Record = {
        "position": range(len(inspection.tokens)),
        "token": inspection.tokens,
        "id": inspection.token_ids,
    }
    columns["|hidden_state|"] = abs(inspection.hidden_states[-1]).mean(axis=1).tolist()
    columns |= {name: gate[-1].mean(axis=1).tolist() for name, gate in inspection.gates.items()}
    if inspection.attentions is not None:
        columns["most_attended"] = inspection.attentions[-1].mean(axis=0).argmax(axis=1).tolist()
    _show_table([list(columns), *(list(map(format_cell, row)) for row in zip(*columns.values(), strict=True))])


def show_transcripts(records: Iterable[Record], as_json: bool, output: Path | None) -> None:
    """Plain lines are in the format of Kaldi's `text`, which its scoring tools read."""
    if output is not None:
        api.write_records(records, output)
        return
    for record in records:
        if as_json:
            print_json(record)
        else:
            print(format_cell(str(record["id"])), *map(format_cell, record["text"].split()))


def show_scores(
    scores: Iterable[api.Score], as_json: bool, output: Path | None, per: str | None, top_k: int | None = None
) -> None:
    if output is not None:
        is_table = api.is_table_path(output)
        api.write_records(api.flatten_scores(scores) if is_table else (score.to_dict() for score in scores), output)
    elif as_json:
        for score in scores:
            print_json(score.to_dict())
    else:
        _show_score_table(scores, per, top_k)


def _show_score_table(scores: Iterable[api.Score], per: str | None, top_k: int | None) -> None:
    console, has_span_rows = Console(highlight=False, soft_wrap=True), per in ("word", "token")
    region_fields = ("surprisal", "entropy") if per == "region" else ()
    totals = f"{'logprob':>10}", f"{'perplexity':>10}", "tokens", "unknown", *region_fields
    header = ("line", *api.SPAN_FIELDS) if has_span_rows else totals
    input_names: list[str] = []

    def format_last_cells(score: api.Score, top_tokens: Iterable[tuple[str, float]]) -> str:
        cells = [score.columns.get(name, "") for name in input_names]
        cells += [", ".join(f"{token!r} {probability:.3f}" for token, probability in top_tokens)] if top_k else []
        return "".join(f"\t{format_cell(cell)}" for cell in cells)

    for line_number, score in enumerate(scores, 1):
        if line_number == 1:
            input_names += [name for name, value in score.columns.items() if value != score.text]
            print(*header, "text", *map(format_cell, input_names), *["top_tokens"] * bool(top_k), sep="\t")
        if has_span_rows:
            for span in score.spans or ():
                numbers = line_number, span.start, span.end, span.logprob, span.surprisal, span.entropy
                print(*map(format_cell, (*numbers, int(span.unknown), score.get_label(span))), sep="\t", end="")
                print(format_last_cells(score, span.top_tokens))
            continue
        perplexity = "" if score.perplexity is None else f"{score.perplexity:.5g}"
        print(f"{score.logprob:>10.3f}\t{perplexity:>10}\t{score.tokens:>6}\t{score.unknown:>7}\t", end="")
        for name in region_fields:
            value = getattr(score, name)
            print(("" if value is None else format_cell(value)).rjust(len(name)), end="\t")
        if score.spans is None:
            print(format_cell(score.text), end="")
        else:
            console.print(_color_words(score), end="")
        print(format_last_cells(score, score.top_tokens))


def _color_words(score: api.Score) -> Text:
    text = Text(CONTROL_CHARACTER.sub(" ", score.text))
    for span in score.spans or ():
        color = next(color for max_bits, color in SURPRISAL_COLORS.items() if span.surprisal < max_bits)
        text.stylize(f"{color} underline" if span.unknown else color, span.start, span.end)
    return text


@contextmanager
def guard_output(command: str, model: str, data: str | None, output: Path | None, overwrite: bool) -> Iterator[None]:
    """Validate `output` (None for standard output) before the block writes it, and store its digest afterwards."""
    if output is None and overwrite:
        raise InputError("--overwrite applies to --output. Add --output FILE, or omit it.")
    path = output and Path(os.path.realpath(output.expanduser()))
    name = "Standard output" if path is None else f"--output {output}"
    input_paths = [] if data is None or data == "-" else _list_input_paths(data)
    for root in list(filter(os.path.isdir, input_paths)):
        for directory, file_names in api.walk_directories(root):
            input_paths += [directory, *map(directory.joinpath, file_names)]
    for directory in filter(os.path.isdir, input_paths):
        if path and path.is_relative_to(directory.resolve()):
            raise InputError(f"{name} is inside the input directory {directory}. Name a file outside it.")
    file_id = _get_file_id(path or sys.stdout)
    if file_id and file_id in map(_get_file_id, [sys.stdin] if data == "-" else input_paths):
        raise InputError(f"{name} is the input, or one of its files. Write the results to another file.")
    if path and file_id and not _is_replaceable(command, path):
        if file_id in map(_get_file_id, Path(model).expanduser().glob("*")):
            raise InputError(f"{name} is a file of the model {model}. Write the results to another file.")
        if path.suffix.lower() not in RESULT_SUFFIXES and _is_binary(path):
            raise InputError(f"{name} is a binary file, such as an image. Write the results to another file.")
        if not overwrite:
            raise InputError(
                f"{name} exists and is not an unedited output of `{command}`. Name another file, or add --overwrite."
            )
    yield
    if path and path.is_file():
        with suppress(OSError):  # without the digest, the next run needs --overwrite
            (digest_file := _get_digest_file(command, path)).parent.mkdir(parents=True, exist_ok=True)
            digest_file.write_text(api.compute_digest(path))


def _get_digest_file(command: str, path: Path) -> Path:
    """The cache file that holds the digest of what `command` last wrote at `path`."""
    from huggingface_hub import constants  # too slow to import for --help

    return Path(constants.HF_ASSETS_CACHE, "hf-gpt1-lstm", command, hashlib.sha256(bytes(path)).hexdigest())


def _is_replaceable(command: str, path: Path) -> bool:
    """Whether the file is empty, or byte-identical to what `command` last wrote there."""
    with suppress(OSError, ValueError):
        return not path.stat().st_size or _get_digest_file(command, path).read_text() == api.compute_digest(path)
    return False


def _is_binary(path: Path) -> bool:
    with path.open("rb") as stream:
        return b"\0" in stream.read(4096)


def _list_input_paths(data: str) -> list[Path]:
    """DATA may be `SOURCE,TARGET` or `PATH@SPLIT`, and a file name may contain either separator."""
    separators = [match.start() for match in re.finditer("[,@]", data)]
    names = [data, *(part.strip() for index in separators for part in (data[:index], data[index + 1 :]))]
    return [Path(name).expanduser() for name in names if name]


def _get_file_id(file: Path | IO[str]) -> tuple[int, int] | None:
    """The device and inode of a regular file, which all of its names and links share."""
    with suppress(OSError, ValueError):
        status = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
        return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
    return None
