"""Images and their captions: from tables, Flickr and COCO caption files, and image directories."""

import json
import logging
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from hf_gpt1_lstm.data.cells import is_nested_too_deeply, parse_references
from hf_gpt1_lstm.data.columns import DEFAULT_OPTIONS, FieldSpec, ReadOptions
from hf_gpt1_lstm.data.files import InputFile, path_exists
from hf_gpt1_lstm.data.readers import is_table_name
from hf_gpt1_lstm.data.readers.delimited import read_cells
from hf_gpt1_lstm.data.readers.directories import find_files, list_files, parse_selector, select_split_files
from hf_gpt1_lstm.data.readers.images import ImageSource, is_image_name
from hf_gpt1_lstm.data.readers.json_records import is_json_lines
from hf_gpt1_lstm.data.readers.rows import Data, Rows, read_rows
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_values

logger = logging.getLogger(__name__)

IMAGE_ALIASES = "file_name", "image_path", "image_name", "image_file", "path", "file", "img", "jpg"
# caption_0 or caption_1 up to caption_20, the longest group first.
CAPTION_GROUPS = [tuple(f"caption_{n}" for n in range(start, end)) for start in (0, 1) for end in range(21, start, -1)]
TEXT_ALIASES = "text", "sentences.raw", "sentence", "description", "comment", "txt"
CAPTION_FIELD = FieldSpec("caption", "references", ("captions", *CAPTION_GROUPS, *TEXT_ALIASES))
IMAGE_FIELD = FieldSpec("image", "image", IMAGE_ALIASES)
FLICKR_LINE = re.compile(r"(?P<image>[^\t]+?\.\w+)#\d+(?:\s+(?P<caption>[^\t]*))?")
# Flickr8k also ships lemmatized captions, under nearly the same name.
FLICKR_NAME = re.compile(r".*(?<!\.lemma)\.token(\.txt)?(\.gz)?", re.IGNORECASE)
IMAGE_DIRECTORY = re.compile(r"images|flicke?r\d+k.*", re.IGNORECASE)
# How `datasets` names a member of a local archive.
ZIP_MEMBER = re.compile(r"zip://(?P<member>.+?)::(?:file://)?(?P<archive>(?!\w+://).+)")
SAMPLE_SIZE = 20  # image names that are looked up in each candidate directory

type Entry = tuple[int, str, list[str]]  # a line or item number, an image name and its captions


@dataclass
class CaptionedImages:
    """Distinct images, each with all its captions."""

    name: str
    images: list[ImageSource]
    captions: list[list[str]]
    columns: dict[str, list[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.images)

    def select(self, indices: list[int]) -> CaptionedImages:
        return replace(self, images=[self.images[i] for i in indices], captions=[self.captions[i] for i in indices])


def read_captioned_images(data: Data, options: ReadOptions = DEFAULT_OPTIONS) -> CaptionedImages:
    """Merge the rows whose images have equal content, and skip images without a caption."""
    merged: dict[str, tuple[ImageSource, list[str]]] = {}
    for rows in _read_image_rows(data, options, with_captions=True):
        for index, (image, captions) in enumerate(zip(rows.values["image"], rows.values["caption"], strict=True)):
            if image is not None:
                merged.setdefault(image.digest, (image, []))[1].extend(captions)
            elif captions:
                raise InputError(f"{rows.format_location(index)} has a caption but no image. Complete or remove it.")
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else rows.name
    captioned = {image: captions for image, captions in merged.values() if captions}
    if not captioned:
        raise InputError(f"{name} has no image with a caption. Give data with at least one.")
    if skipped_count := len(merged) - len(captioned):
        logger.warning("%s: skipping %d of %d images, which have no caption.", name, skipped_count, len(merged))
    return CaptionedImages(name, list(captioned), list(captioned.values()), rows.columns)


def read_images(data: Data, options: ReadOptions = DEFAULT_OPTIONS) -> Rows:
    """An image file, a directory's images in sorted order, or each row's image: None where a row names none."""
    if isinstance(data, str | os.PathLike) and os.path.isdir(root := Path(data).expanduser()):  # noqa: PTH112
        if paths := [root / path for path in list_files(root) if is_image_name(path)]:
            return Rows(os.fspath(data), {"image": [ImageSource(str(path), path) for path in paths]})
    elif isinstance(data, str | os.PathLike) and is_image_name(Path(data)):
        data = [data]
    overrides = {name: value for name, value in (options.columns or {}).items() if name != "caption"}
    result = Rows("the images", {"image": []})
    for rows in _read_image_rows(data, replace(options, columns=overrides), with_captions=False):
        result.values["image"] += rows.values["image"]
        for columns in rows.input_columns or [{}] * len(rows):
            # An embedded image is no tabular value; the result's `image` identifies it.
            embedded = {name for name in rows.columns.get("image", ()) if not isinstance(columns.get(name), str)}
            result.input_columns.append({name: value for name, value in columns.items() if name not in embedded})
    return result


def _read_image_rows(data: Data, options: ReadOptions, with_captions: bool) -> Iterator[Rows]:
    """Each file's rows, with an `ImageSource` or None as `image`."""
    fields = [IMAGE_FIELD, CAPTION_FIELD] if with_captions else [IMAGE_FIELD]
    name, selector = parse_selector(os.fspath(data)) if isinstance(data, str | os.PathLike) else ("", None)
    root = Path(name).expanduser()
    if not path_exists(name) or not (root.is_file() or root.is_dir()):  # no base directory for the image paths
        yield _resolve_images(read_rows(data, fields, options))
        return
    if is_image_name(root) and root.is_file():
        raise InputError(f"{data} is an image without captions. Give a table with the columns image and caption.")
    for path in _find_tables(root, options.split, selector) if root.is_dir() else [root]:
        rows = _read_caption_file(find_files(str(path), options)[0], with_captions)
        is_split_list = not is_table_name(path) and bool(_find_flickr_files(path.parent))
        is_flickr_or_coco = rows is not None or is_split_list
        if rows is None:
            rows = read_rows(f"{path}@{selector}" if selector else path, fields, options)
        yield _resolve_images(rows, path, is_flickr_or_coco)


def _find_tables(root: Path, split: str, selector: str | None) -> list[Path]:
    """An image directory's metadata files, or else its tables."""
    tables = list(filter(is_table_name, list_files(root)))
    tables = [path for path in tables if path.name.lower().startswith("metadata.")] or tables
    if not tables:
        raise InputError(
            f"The directory {root} has no metadata.csv, metadata.jsonl or other table. Add one with the columns "
            "file_name and caption, or name the file that holds the captions or lists a split's images."
        )
    return [root / path for path in (tables if selector else select_split_files(str(root), tables, split))]


def _read_caption_file(file: InputFile, with_captions: bool) -> Rows | None:
    """Read a COCO file, a Flickr caption file or a Flickr split list. Return None for any other file."""
    if file.suffix == ".json":
        return None if is_json_lines(file) else _read_coco(file)
    if is_table_name(file.name) and file.suffix not in (".csv", ".tsv"):
        return None
    head = [line.strip() for line in file.read_head(5)]
    if head and FLICKR_LINE.fullmatch(head[0]):
        return _group_entries(file, "line", _read_flickr(file))
    if with_captions and head and all(is_image_name(line) and not re.search("[\t,;|]", line) for line in head):
        return _group_entries(file, "line", _read_split_list(file))
    return None


def _group_entries(file: InputFile, unit: str, entries: Iterable[Entry]) -> Rows:
    captions: dict[str, list[str]] = {}
    locations = []
    for number, image, texts in entries:
        if image not in captions:
            locations.append((f"{file.name}, {unit}", number))
        captions.setdefault(image, []).extend(texts)
    return Rows(file.name, {"image": list(captions), "caption": list(captions.values())}, locations=locations)


def _find_flickr_files(directory: Path) -> list[Path]:
    """The caption files in `directory`, without the gzipped copy of one that is also decompressed."""
    paths = sorted(path for path in directory.glob("[!.]*") if FLICKR_NAME.fullmatch(path.name))
    return [path for path in paths if path.suffix != ".gz" or path.with_suffix("") not in paths]


def _read_numbered_lines(file: InputFile) -> Iterator[tuple[int, str]]:
    """Parse cells, since a spreadsheet that saves the file quotes some captions."""
    for number, cells in read_cells(file, lambda _: False):
        if line := "\t".join(" ".join(cell.split()) for cell in cells).strip():
            yield number, line


def _read_flickr(file: InputFile) -> Iterator[Entry]:
    for number, line in _read_numbered_lines(file):
        if not (match := FLICKR_LINE.fullmatch(line)):
            raise InputError(
                f"{file.name}, line {number} is {format_values([line])}, but IMAGE#NUMBER, a tab and a caption "
                "are expected. Correct or remove it."
            )
        yield number, match["image"], parse_references([match["caption"]])


def _read_split_list(file: InputFile) -> Iterator[Entry]:
    """A list of image names takes its captions from the caption file in its directory."""
    paths = [] if file.path is None else _find_flickr_files(file.path.parent)
    if len(paths) != 1:
        raise InputError(
            f"{file.name} lists images without captions, so its directory needs one caption file such as "
            f"Flickr8k.token.txt, but has {len(paths)}. Add it, or give a table with the columns image and caption."
        )
    caption_file = InputFile(str(paths[0]), paths[0], file.encoding)
    captions = dict(zip(*_group_entries(caption_file, "line", _read_flickr(caption_file)).values.values(), strict=True))
    return ((number, name, captions.get(name, [])) for number, name in _read_numbered_lines(file))


def _read_coco(file: InputFile) -> Rows | None:
    try:
        document = None if is_nested_too_deeply(text := file.read_text()) else json.loads(text)
    except json.JSONDecodeError:
        return None  # the table reader reports the error with its location
    if not isinstance(document, dict) or "images" not in document or not {"annotations", "info"} & document.keys():
        return None
    try:
        images = [(str(image["id"]), str(image["file_name"])) for image in document["images"]]
        annotations = [
            (str(item["image_id"]), parse_references([item["caption"]])) for item in document.get("annotations", ())
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{file.name} is not a COCO caption file ({type(error).__name__}: {error}). Each of its images needs "
            "an id and a file_name, and each annotation an image_id and a caption."
        ) from error
    captions: dict[str, list[str]] = {image_id: [] for image_id, _ in images}
    if len(captions) < len(images):
        raise InputError(f"{file.name} has several images with one id. Make the ids unique.")
    for number, (image_id, texts) in enumerate(annotations, 1):
        if image_id not in captions:
            raise InputError(f"{file.name}, annotation {number}: no image has the id {image_id}. Correct or remove it.")
        captions[image_id] += texts
    entries = ((number, name, captions[image_id]) for number, (image_id, name) in enumerate(images, 1))
    return _group_entries(file, "image", entries)


def _resolve_images(rows: Rows, file: Path | None = None, is_flickr_or_coco: bool = False) -> Rows:
    """Replace each image cell with its `ImageSource`. Paths are relative to `file`, or to the working directory."""
    cells = rows.values["image"]
    names = list(dict.fromkeys(cell for cell in cells if isinstance(cell, str) and cell))
    directory = Path() if file is None else _select_image_directory(rows.name, names, file, is_flickr_or_coco)
    open_archive = cache(zipfile.Path)
    images: dict[str, ImageSource | None] = {"": None}  # by name, so that each digest is computed once
    for index, cell in enumerate(cells):
        if not isinstance(cell, str):
            cells[index] = ImageSource(rows.format_location(index), cell)
        elif cell in images:
            cells[index] = images[cell]
        elif match := ZIP_MEMBER.fullmatch(cell):
            cells[index] = images[cell] = _find_zip_member(rows.format_location(index), match, open_archive)
        elif path := _find_image(directory, cell):
            cells[index] = images[cell] = ImageSource(cell, path)
        else:
            remedy = "URLs are not fetched: download it" if "://" in cell else "Correct the path"
            if file and (matches := [other for other in _list_nearby_directories(file) if _find_image(other, cell)]):
                remedy = f"A file of that name is in {matches[0]}: if that is the image, add the directory to its path"
            raise InputError(
                f"{rows.format_location(index)}: there is no image {format_values([cell])} in {directory.resolve()}. "
                f"{remedy}, or remove the row."
            )
    return rows


def _select_image_directory(source: str, names: list[str], file: Path, is_flickr_or_coco: bool) -> Path:
    """The directory of `file`, unless none of `names` is there and the format's layout has another that has them."""
    if not names or any(_find_image(file.parent, name) for name in names):
        return file.parent

    def is_in_layout(directory: Path) -> bool:
        is_child, is_conventional = directory.parent == file.parent.resolve(), IMAGE_DIRECTORY.fullmatch(directory.name)
        if is_flickr_or_coco:  # their archives extract side by side: val2017/ and annotations/captions_val2017.json
            return bool(is_child or is_conventional or file.stem.endswith(f"_{directory.name}"))
        return bool(is_child and is_conventional)  # Flickr8k is also distributed as a table beside Images/

    counts = {
        directory.resolve(): sum(_find_image(directory, name) is not None for name in names[:SAMPLE_SIZE])
        for directory in filter(is_in_layout, _list_nearby_directories(file))
    }
    best = sorted(directory for directory, count in counts.items() if count and count == max(counts.values()))
    if len(best) > 1:
        raise InputError(
            f"{source} names images such as {format_values(names[:1])} that are in several directories: "
            f"{format_values(best)}. Add the directory to their paths, or move the file into the right one."
        )
    if best and not is_flickr_or_coco:
        logger.warning("Reading the images of %s from %s.", source, best[0])
    return best[0] if best else file.parent


def _list_nearby_directories(file: Path) -> list[Path]:
    directory = file.parent.resolve()
    return [*directory.glob("*/"), *directory.parent.glob("*/"), *directory.parent.glob("images/*/")]


def _find_zip_member(location: str, match: re.Match[str], open_archive: Callable[[str], zipfile.Path]) -> ImageSource:
    try:
        member = open_archive(match["archive"]) / match["member"]
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{location}: cannot read the archive {match['archive']}: {error}. Replace it.") from error
    if not member.is_file():
        raise InputError(f"{location}: there is no image {match['member']!r} in {match['archive']}. Remove the row.")
    return ImageSource(match["member"], member)


def _find_image(directory: Path, name: str) -> Path | None:
    # Windows writes backslashes, and Flickr's captions keep their #0 when they are saved as a table.
    spellings = name, name.replace("\\", "/"), re.sub(r"#\d+$", "", name)
    # `os.path`, unlike `Path`, does not raise on a name that cannot be one.
    paths = (directory / os.path.expanduser(spelling) for spelling in spellings)  # noqa: PTH111
    return next(filter(os.path.isfile, paths), None)
