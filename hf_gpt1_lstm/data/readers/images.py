"""An image on disk or in memory: its digest and its pixels."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from PIL import Image, UnidentifiedImageError

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.models.processing_captioner import upright_rgb
from hf_gpt1_lstm.utils.global_state import suppress_warnings

MAX_PIXELS = 120_000_000
# Image processors scale the shorter side up, which would make a thin strip enormous.
MAX_ASPECT_RATIO = 100
# Pillow supports more formats, but decodes some of them with external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
# HEIC is included so that such a photo raises an error and is not skipped.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif"),
}
# What Pillow and zipfile raise for damaged or encrypted data.
DECODING_ERRORS = OSError, ValueError, SyntaxError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error
PLOT_CREATOR = "hf-gpt1-lstm attention plot"  # stored in the PNG or SVG metadata
METADATA_KEYS = {".png": "Software", ".svg": "Creator"}
HEADER_BYTES = 2048  # both formats store metadata before the image data


def is_image_name(name: str | Path) -> bool:
    return Path(name).suffix.lower() in IMAGE_SUFFIXES


@dataclass(frozen=True, eq=False)
class ImageSource:
    name: str  # the path as the user wrote it, or the row that holds the image
    source: Path | zipfile.Path | bytes | Image.Image

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the content, so that a copy is the same image. Computing it also validates the header."""
        if isinstance(self.source, Image.Image):
            image = self.read()
            return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()
        with self._open(), self._open_file() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    def read(self) -> Image.Image:
        with self._open() as image:
            return upright_rgb(image)

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        location = self.source if isinstance(self.source, Path) else self.name
        size_problem = f"more than the limit of {MAX_PIXELS:,} pixels. Scale it down."
        try:
            with self._open_header() as image:
                if image.info.get("Software") == PLOT_CREATOR:
                    raise InputError(f"{location} is a plot that `predict` wrote. Give the original image.")
                width, height = image.size
                if width * height > MAX_PIXELS:
                    raise InputError(f"{location} is {width:,} × {height:,}, {size_problem}")
                if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
                    raise InputError(
                        f"{location} is {width:,} × {height:,}, but one side may be at most {MAX_ASPECT_RATIO} times "
                        "the other. Crop it."
                    )
                yield image
        except InputError:
            raise
        except Image.DecompressionBombError:
            raise InputError(f"{location} has {size_problem}") from None
        except UnidentifiedImageError:
            raise InputError(
                f"{location} is not an image in one of {', '.join(FORMATS)}. Convert or remove it."
            ) from None
        except DECODING_ERRORS as error:
            raise InputError(f"The image {location} cannot be read: {error}. Replace or remove it.") from error

    @contextmanager
    def _open_header(self) -> Iterator[Image.Image]:
        if isinstance(self.source, Image.Image):
            yield self.source  # owned by the caller, so it stays open
            return
        with self._open_file() as file:
            # Pillow warns below MAX_PIXELS. Only the header is read under the lock; decoding is concurrent.
            with suppress_warnings():
                image = Image.open(file, formats=FORMATS)
            with image:
                yield image

    def _open_file(self) -> IO[bytes]:
        assert not isinstance(self.source, Image.Image)
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb")


def is_plot(path: Path) -> bool:
    if path.suffix not in METADATA_KEYS or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return PLOT_CREATOR.encode() in file.read(HEADER_BYTES)
    except OSError:
        return False
