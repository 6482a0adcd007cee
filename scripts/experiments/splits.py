"""Training, validation and test data, for the experiments whose public files are not those as they stand."""

import csv
import io
import json
import random
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched
from pathlib import Path, PurePosixPath

from hf_gpt1_lstm import InputError

from .public_files import open_input_file
from .registry import Experiment

Files = dict[str, list[Path]]

TATOEBA_TEST_SENTENCES = 1000
SAMSUM_VALID_DIALOGUES = 100
HOLDOUT_INTERVAL = 5
PARAGRAPH_SENTENCES, PARAGRAPH_TEST_INTERVAL = 5, 100
FLICKR8K_IMAGES = {"train": 1300, "valid": 150, "test": 150}


def tatoeba(files: Files, directory: Path) -> Files:
    """A sentence recurs with other translations, so no pair that shares a text with the test is trained on."""
    (path,) = files["pairs"]
    # Later exports have a third column, of credits.
    pairs = [
        [text.strip() for text in line.split("\t")[:2]] for line in open_input_file(path).iter_lines() if line.strip()
    ]
    english = sorted({pair[0] for pair in pairs})
    if len(english) <= TATOEBA_TEST_SENTENCES or any(len(pair) < 2 for pair in pairs):
        raise InputError(
            f"{path} must have more than {TATOEBA_TEST_SENTENCES:,} English sentences, each followed by a tab "
            "and its translation. Download it again."
        )
    selected = set(random.Random(0).sample(english, TATOEBA_TEST_SENTENCES))
    test = [pair for pair in pairs if pair[0] in selected]
    held_out = {text for pair in test for text in pair}
    sides = {"train": [pair for pair in pairs if held_out.isdisjoint(pair)], "test": test}
    return {split: [_write(directory / f"cmn.{split}.txt", map("\t".join, side))] for split, side in sides.items()}


def samsum(files: Files, directory: Path) -> Files:
    """Validation writes summaries, which is slow, so it has only the first dialogues."""
    (path,) = files["valid"]
    try:
        dialogues = json.loads(open_input_file(path).read_text())[:SAMSUM_VALID_DIALOGUES]
    except (json.JSONDecodeError, TypeError, KeyError) as error:
        raise InputError(f"{path} is not a JSON array of dialogues ({error}). Download it again.") from error
    return files | {"valid": [_write(directory / "val.json", [json.dumps(dialogues)])]}


def flickr8k(files: Files, directory: Path) -> Files:
    """The first images of each official split, unpacked beside their lists and captions."""
    _write(directory / "Flickr8k.token.txt", open_input_file(files["captions"][0]).iter_lines())
    lists = {
        split: open_input_file(files[split][0]).read_text().split()[:count] for split, count in FLICKR8K_IMAGES.items()
    }
    required = {name for names in lists.values() for name in names}
    (images := directory / "images").mkdir(exist_ok=True)
    try:
        with zipfile.ZipFile(files["images"][0]) as archive:
            for member in archive.namelist():
                if (name := PurePosixPath(member).name) in required:
                    (images / name).write_bytes(archive.read(member))
    except zipfile.BadZipFile as error:
        raise InputError(f"{files['images'][0]} cannot be unpacked ({error}). Download it again.") from error
    return {split: [_write(directory / files[split][0].name.removesuffix(".gz"), lists[split])] for split in lists}


def select_few_shot_rows(files: Files, directory: Path, rows_per_class: int) -> Files:
    """The first training rows of each class, which is in the last column."""
    header, *rows = _read_csv(files["train"][0])
    counts: Counter[str] = Counter()
    selected = []
    for row in rows:
        counts[row[-1]] += 1
        if counts[row[-1]] <= rows_per_class:
            selected.append(row)
    return files | {"train": [_write_csv(directory / "train.csv", [header, *selected])]}


def hold_out_rows(files: Files, directory: Path) -> Files:
    """Rows 5, 10, 15 and so on are the test data, for a file that is sorted by class."""
    header, *rows = _read_csv(files["rows"][0])
    train = [row for number, row in enumerate(rows, 1) if number % HOLDOUT_INTERVAL]
    sides = {"train": train, "test": rows[HOLDOUT_INTERVAL - 1 :: HOLDOUT_INTERVAL]}
    return {split: [_write_csv(directory / f"{split}.csv", [header, *side])] for split, side in sides.items()}


def build_english_paragraphs(files: Files, directory: Path) -> Files:
    """One paragraph a line: a story, or unrelated sentences. The model thus learns that a sentence may follow one."""
    lines = (line for path in files["pairs"] + files["captions"] for line in open_input_file(path).iter_lines())
    sentences, generator = sorted({line.partition("\t")[0].strip() for line in lines}), random.Random(0)
    generator.shuffle(sentences)
    paragraphs = list(map(" ".join, batched(sentences, PARAGRAPH_SENTENCES, strict=False)))
    # A story's row has an id, four sentences, two endings and the number of the right one.
    stories = (row for path in files["stories"] for row in _read_csv(path)[1:])
    paragraphs += [" ".join([*row[1:5], row[4 + int(row[7])]]) for row in stories]
    generator.shuffle(paragraphs)
    test_count = len(paragraphs) // PARAGRAPH_TEST_INTERVAL
    sides = {"train": paragraphs[test_count:], "test": paragraphs[:test_count]}
    return {split: [_write(directory / f"english.{split}.txt", side)] for split, side in sides.items()}


PREPARERS: dict[str, Callable[[Files, Path], Files]] = {
    "tatoeba": tatoeba,
    "samsum": samsum,
    "flickr8k": flickr8k,
    "10-shot": partial(select_few_shot_rows, rows_per_class=10),
    "32-shot": partial(select_few_shot_rows, rows_per_class=32),
    "holdout": hold_out_rows,
    "english-paragraphs": build_english_paragraphs,
}


def prepare(experiment: Experiment, paths: dict[str, Path], directory: Path) -> dict[str, str]:
    """Each split as the package's DATA. Whatever must be written goes into `directory`, the same each time."""
    files = {split: [paths[name] for name in names] for split, names in experiment.files.items()}
    if experiment.prepare:
        directory.mkdir(exist_ok=True)
        files = PREPARERS[experiment.prepare](files, directory)
    return {split: ",".join(map(str, parts)) for split, parts in files.items()}


def _read_csv(path: Path) -> list[list[str]]:
    rows = [row for row in csv.reader(io.StringIO(open_input_file(path).read_text(), newline="")) if row]
    if len(rows) < 2:
        raise InputError(f"{path} has no rows. Download it again.")
    return rows


def _write_csv(path: Path, rows: list[list[str]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def _write(path: Path, lines: Iterable[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path
