"""The input files that a path denotes, and the split and class of each file in a directory."""

import codecs
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from hf_gpt1_lstm.data import columns
from hf_gpt1_lstm.data.columns import SELECT_ALL, ReadOptions, is_split_name, parse_split
from hf_gpt1_lstm.data.files import InputFile, check_gzip, get_format_suffix, path_exists
from hf_gpt1_lstm.data.readers import is_table_name
from hf_gpt1_lstm.data.readers.images import is_plot
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_argument, format_values

logger = logging.getLogger(__name__)

IGNORED_NAME = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini", re.IGNORECASE)
DOCUMENTATION_NAME = re.compile(r"(readme|licen[cs]e|copying)(\.(txt|md|rst))?", re.IGNORECASE)
EMBEDDED_SPLIT = re.compile(r"train(ing)?|test(ing)?|dev|val(id(ation)?)?", re.IGNORECASE)
UNLABELED_DIRECTORY = re.compile(r"unsup(ervised)?|unlabell?ed", re.IGNORECASE)
MAX_AUXILIARY_FILES = 2  # text files beside tables, such as classes.txt
# Any of these marks a run in progress, a saved model or tokenizer, or an export.
OUTPUT_MARKER = re.compile(r"\.gpt1-lstm\..*|.*\.(safetensors|onnx)|tokenizer_config\.json")


def parse_selector(name: str) -> tuple[str, str | None]:
    """Split `"book.xlsx@train"` or `"directory@all"` into the path and the selector. Other names have no selector."""
    if not path_exists(name):
        for match in re.finditer("@", name[:4096]):
            path, selector = name[: match.start()], name[match.end() :]
            if (selector == SELECT_ALL or is_table_name(path)) and path_exists(path):
                return path, selector
    return name, None


def find_files(name: str, options: ReadOptions, *, prefer_tables: bool = False) -> list[InputFile]:
    """The file, standard input, or a directory's files for `options.split` in sorted order."""
    try:
        "".encode(options.encoding)
        encoding = codecs.lookup(options.encoding).name
    except LookupError:
        argument = format_argument("encoding", options.encoding)
        raise InputError(f"{argument} is unknown. Try utf-8, utf-16, gbk or cp1252.") from None
    if name == "-":
        return [InputFile("standard input", None, encoding)]
    name, selector = parse_selector(name)
    if not path_exists(name):
        raise InputError(
            f"There is no file or directory {name[:300]!r}. Check the path; the working directory is {Path.cwd()}."
        )
    root = Path(name).expanduser()
    if not root.is_dir():
        return [check_gzip(InputFile(name, root, encoding, selector))]

    all_paths = list_files(root)
    paths = [path for path in all_paths if not DOCUMENTATION_NAME.fullmatch(path.name)]
    if selector != SELECT_ALL:
        paths = select_split_files(name, paths, options.split)
    if prefer_tables and (tables := list(filter(is_table_name, paths))):
        if sum(get_format_suffix(path.name) == ".txt" for path in paths) > max(len(tables), MAX_AUXILIARY_FILES):
            raise InputError(
                f"The directory {name} holds both text files and tables ({format_values(tables, 3)}). "
                "Name a table, or move the tables elsewhere."
            )
        paths = tables
    if not paths:
        raise InputError(f"The directory {name} has no data files. Give a data file, or a directory of them.")
    if skipped := sorted({*all_paths} - {*paths}):
        examples = format_values(skipped, 3)
        logger.warning("Skipping %d of %d files in %s: %s.", len(skipped), len(all_paths), name, examples)
    return [check_gzip(InputFile(str(root / path), root / path, encoding, None, path)) for path in paths]


def walk_directories(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each directory once, with its file names. Follow links, and skip hidden directories, runs, models and exports."""
    visited = set()
    for directory, subdirectories, names in root.walk(follow_symlinks=True):
        is_output = directory != root and _is_output_directory(directory, subdirectories + names)
        if is_output or directory.resolve() in visited:
            subdirectories.clear()
            continue
        visited.add(directory.resolve())
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield directory, names


def list_files(root: Path) -> list[Path]:
    """Relative paths in sorted order, without `IGNORED_NAME` files and attention plots."""
    paths = [directory / name for directory, names in walk_directories(root) for name in names]
    paths = [path for path in paths if not IGNORED_NAME.fullmatch(path.name)]
    return sorted(path.relative_to(root) for path in paths if path.is_file() and not is_plot(path))


def select_split_files(directory: str, paths: list[Path], split: str) -> list[Path]:
    """The `paths` that serve `split`."""
    embedded = _find_embedded_splits(paths)
    components = embedded | {path: component for path in paths if (component := _find_split_component(path))}
    splits = {path: parse_split(component) for path, component in components.items()}
    if not splits:
        return paths
    # Text files beside tables that are named for splits, or the reverse, are auxiliary.
    formats = set(map(is_table_name, splits))
    unsplit = [path for path in paths if path not in splits and is_table_name(path) in formats]
    is_mostly_unsplit = len(unsplit) > len(splits)
    are_titles = not (embedded or any(map(_is_definite_split, components.values())))  # such as "blood test.txt"
    are_titles &= is_mostly_unsplit or all(" " in path.name and path.name == components[path] for path in splits)
    remedy = f"Name a file or subdirectory, or read every file with {directory}@{SELECT_ALL}."
    if split != "train" and (are_titles or (split == columns.PREDICTION_SPLIT and unsplit)):
        return paths
    if split == "train" and unsplit:
        is_text_corpus = is_mostly_unsplit and formats == {False} and set(splits.values()) == {"train"}
        if are_titles or is_text_corpus or "train" not in splits.values():
            # Even a title is excluded, since a leak is the worse error. `find_files` warns.
            return [path for path in paths if splits.get(path, "train") == "train"]
        if is_mostly_unsplit:
            raise InputError(
                f"The directory {directory} has files that are named for a split ({format_values(list(splits), 3)}) "
                f"among {len(unsplit):,} that are not. {remedy}"
            )
    component_splits = {components[path]: splits[path] for path in splits}
    selected = set(columns.select_split(f"The directory {directory}", component_splits, split, remedy))
    return [path for path in paths if components.get(path) in selected]


def _find_split_component(path: Path) -> str | None:
    """The component that names the split: a held-out directory, else a definite file name, else the outermost."""
    directories = [name for name in path.parts[:-1] if is_split_name(name) and parse_split(name) != "train"]
    return next(filter(parse_split, [*directories, *filter(_is_definite_split, [path.name]), *path.parts]), None)


def _find_embedded_splits(paths: list[Path]) -> dict[Path, str]:
    """The split words of sibling files that differ only by them, such as imdbtrain.csv and imdbtest.csv."""
    groups: defaultdict[Path, dict[Path, str]] = defaultdict(dict)
    for path in paths:
        for match in EMBEDDED_SPLIT.finditer(path.name):
            groups[path.with_name(f"{path.name[: match.start()]}*{path.name[match.end() :]}")][path] = match[0]
    return {path: word for group in groups.values() if len(group) > 1 for path, word in group.items()}


def _is_definite_split(name: str) -> bool:
    """True for "test", "ptb.test.txt" and any table with a split in its name, but not for "blood test.txt"."""
    return bool(parse_split(name)) and (is_table_name(name) or any(map(is_split_name, name.split("."))))


def _is_output_directory(directory: Path, names: list[str]) -> bool:
    if any(map(OUTPUT_MARKER.fullmatch, names)):
        return True
    if "run.json" not in names:
        return False
    with InputFile(str(path := directory / "run.json"), path, "utf-8").open_binary() as stream:
        return bool(re.search(rb'"writer":\s*"hf-gpt1-lstm"', stream.read(1000)))


def find_class_names(files: list[InputFile]) -> dict[InputFile, str | None]:
    """The class of each file in a subdirectory: its outermost directory that not all such files share."""
    directories = {file: file.relative_path.parts[:-1] for file in files if file.relative_path}
    directories = {file: parts for file, parts in directories.items() if parts}
    shared = set.intersection(*map(set, directories.values())) if directories else set()
    class_names: dict[InputFile, str | None] = {}
    for file, parts in directories.items():
        candidates = [part for part in parts if part not in shared]
        candidates += [part for part in reversed(parts) if not is_split_name(part)]
        if candidates:
            class_names[file] = None if UNLABELED_DIRECTORY.fullmatch(candidates[0]) else candidates[0]
    return class_names


def check_skipped_classes(files: Iterable[InputFile]) -> None:
    """Raise `InputError` if split selection skipped a directory of documents beside the class directories."""
    directories = {file.path.parent for file in files if file.path}
    for parent in {directory.parent for directory in directories if not is_split_name(directory.name)}:
        for sibling in sorted({*parent.iterdir()} - directories):
            if parse_split(sibling.name) and any(sibling.glob("*.txt")):
                raise InputError(
                    f"{sibling} may be a class or a held-out split. If it is a class, read {parent}@{SELECT_ALL}. "
                    "Otherwise move it out."
                )
