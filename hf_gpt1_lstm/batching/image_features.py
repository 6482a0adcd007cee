"""A disk cache of a frozen backbone's image features.

A file is named by the digest of its image, in a directory named by the digest of everything else that determines the
features. So no entry can be stale, and runs can share the cache. A file's modification time is that of its last use.
"""

import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import huggingface_hub
import torch
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from hf_gpt1_lstm.batching.micro_batches import split_micro_batches
from hf_gpt1_lstm.data.readers.images import ImageSource
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.models.modeling_captioner import ImageEncoder
from hf_gpt1_lstm.models.processing_captioner import ImageCaptionerProcessor
from hf_gpt1_lstm.utils.files import write_atomically
from hf_gpt1_lstm.utils.messages import format_count

logger = logging.getLogger(__name__)

FEATURES_VERSION = 2  # increment it when the result of `ImageEncoder.extract_features` or `ImageSource.read` changes
DIGEST_VERSION = 1  # part of a run's data fingerprint: changing it stops unfinished runs from resuming
MAX_CACHE_BYTES = 10 * 10**9
MIN_EVICTION_AGE_SECONDS = 24 * 3600  # a more recently used file may belong to an active run


def preprocess_images(processor: ImageCaptionerProcessor, images: Sequence[ImageSource]) -> Tensor:
    """Decode one image at a time, since a full-size photo is far larger than its `pixel_values`."""
    return torch.cat([processor(images=image.read())["pixel_values"] for image in images])


@torch.no_grad()
def compute_features(
    encoder: ImageEncoder, processor: ImageCaptionerProcessor, images: Sequence[ImageSource]
) -> Tensor:
    pixel_values = (preprocess_images(processor, batch) for batch in _split_images(encoder, images))
    return torch.cat([encoder.extract_features(batch.to(encoder.centre.device)) for batch in pixel_values])


def compute_backbone_digest(encoder: ImageEncoder, processor: ImageCaptionerProcessor) -> str:
    """Hash the preprocessing settings, the backbone's config and its weights."""
    vision_config = {name: value for name, value in encoder.backbone.config.to_dict().items() if name[0] != "_"}
    settings = DIGEST_VERSION, encoder.config.grid_size, vision_config, processor.image_processor.to_dict()
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, tensor in encoder.backbone.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.float().cpu().contiguous().numpy())
    return digest.hexdigest()


class FeatureCache:
    def __init__(
        self, encoder: ImageEncoder, processor: ImageCaptionerProcessor, use_bf16: bool, fallback_directory: Path
    ) -> None:
        """`fallback_directory` is used if the Hugging Face cache is not writable."""
        self.encoder, self.processor, self.use_bf16 = encoder, processor, use_bf16
        digest = compute_backbone_digest(encoder, processor)
        name = f"{digest[:32]}-v{FEATURES_VERSION}-{'bf16' if use_bf16 else 'fp32'}"
        try:
            self.directory = huggingface_hub.cached_assets_path("hf-gpt1-lstm", "image-features", name)
            tempfile.TemporaryFile(dir=self.directory).close()
        except OSError, ValueError:
            self.directory = fallback_directory / "image-features" / name

    def __call__(self, images: Sequence[ImageSource]) -> Tensor:
        """(images, grid cells, channels). Features that were deleted since `fill` are recomputed."""
        self.fill(images)
        return torch.stack([load_file(self._get_path(image))["features"] for image in images])

    def fill(self, images: Sequence[ImageSource]) -> Self:
        """Compute the missing features. An interrupted call loses only its current batch."""
        if not (missing := [image for image in images if not self._touch_entry(image)]):
            return self
        logger.warning(f"Computing the features of {format_count(len(missing), 'images')}, cached in {self.directory}.")
        batches, console = _split_images(self.encoder, missing), Console(stderr=True)
        for batch in track(batches, "Features", console=console, transient=True, disable=not console.is_terminal):
            with torch.autocast(self.encoder.centre.device.type, torch.bfloat16, enabled=self.use_bf16):
                features = compute_features(self.encoder, self.processor, batch)
            for image, grid in zip(batch, features.to("cpu", torch.bfloat16 if self.use_bf16 else None), strict=True):
                self._write_entry(image, grid)
        prune_cache(self.directory.parent)
        return self

    def _get_path(self, image: ImageSource) -> Path:
        return self.directory / f"{image.digest}.safetensors"

    def _touch_entry(self, image: ImageSource) -> bool:
        """Return whether `image` has a valid entry, and mark that as recently used."""
        try:
            with safe_open(self._get_path(image), "pt"):  # it rejects a truncated file
                with suppress(PermissionError):  # another user's file is valid too
                    os.utime(self._get_path(image))
                return True
        except OSError, SafetensorError:
            return False

    def _write_entry(self, image: ImageSource, features: Tensor) -> None:
        # A copy recomputes the digest. Without this check, new features would be stored under the old digest.
        if replace(image).digest != image.digest:
            raise InputError(f"The image {image.name} was changed during the run. Run the command again.")
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with write_atomically(self._get_path(image)) as temporary_path:
                temporary_path.touch(0o600)  # features can reveal a private image
                temporary_path.write_bytes(save({"features": features.contiguous()}))
        except OSError as error:
            raise InputError(
                f"Cannot write image features to {self.directory}: {error.strerror}. "
                "Free disk space, or set HF_ASSETS_CACHE to another directory."
            ) from error


def prune_cache(cache_directory: Path) -> None:
    """Delete the least recently used files until the cache is within `MAX_CACHE_BYTES`."""
    entries = []
    for path in (*cache_directory.glob("*/*.safetensors"), *cache_directory.glob("*/*.partial")):
        with suppress(OSError):  # another run may be pruning concurrently
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    excess_bytes = sum(size for _, size, _ in entries) - MAX_CACHE_BYTES
    for last_used, size, path in sorted(entries):
        if excess_bytes <= 0 or time.time() - last_used < MIN_EVICTION_AGE_SECONDS:
            break
        with suppress(OSError):
            path.unlink()
        excess_bytes -= size


def _split_images(encoder: ImageEncoder, images: Sequence[ImageSource]) -> list[list[ImageSource]]:
    """On a CPU, the activations of a larger batch exceed the processor's cache."""
    return list(split_micro_batches(images, 4 if encoder.centre.is_cpu else 32))
