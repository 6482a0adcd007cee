import os
import shutil

import huggingface_hub
import pytest
import torch
from tiny_images import feature_cache, image, save_backbone, vision_config  # noqa: F401

from hf_gpt1_lstm import ImageCaptionerConfig, ImageCaptionerForConditionalGeneration, InputError
from hf_gpt1_lstm.batching import image_features
from hf_gpt1_lstm.batching.image_features import FeatureCache, compute_features
from hf_gpt1_lstm.data.readers.images import ImageSource
from hf_gpt1_lstm.loading.vision_backbone import load_image_processor
from hf_gpt1_lstm.models.processing_captioner import ImageCaptionerProcessor
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer


@pytest.fixture
def cache(tmp_path, feature_cache):  # noqa: F811
    shutil.rmtree(feature_cache, ignore_errors=True)
    config = ImageCaptionerConfig(vision_config=vision_config("resnet"), feature_size=16, vocab_size=8)
    processor = ImageCaptionerProcessor(load_image_processor(save_backbone(tmp_path)), build_tokenizer(["a b"]))
    return FeatureCache(
        ImageCaptionerForConditionalGeneration(config).eval().encoder, processor, False, tmp_path / "fallback"
    )


def save_image(path, color):
    image(color).save(path)  # BMP, so that every color takes the same size
    os.utime(path, (1, 1))
    return [ImageSource(path.name, path)]


def test_edited_image_with_same_size_and_mtime_is_recomputed(cache, tmp_path):
    for color in ("red", "blue"):
        images = save_image(tmp_path / "a.bmp", color)
        assert torch.equal(cache(images), compute_features(cache.encoder, cache.processor, images))


def test_image_edited_during_run_is_not_cached_under_old_digest(cache, tmp_path):
    (red,) = save_image(tmp_path / "a.bmp", "red")
    assert red.digest != save_image(tmp_path / "a.bmp", "blue")[0].digest
    with pytest.raises(InputError, match=r"a\.bmp was changed during the run"):
        cache.fill([red])
    assert not list(cache.directory.iterdir())


def test_prune_cache_evicts_least_recently_used_and_keeps_recent_entries(cache, tmp_path, monkeypatch):
    red, green, blue, yellow = (
        save_image(tmp_path / f"{name}.bmp", name)[0] for name in ("red", "green", "blue", "yellow")
    )

    def list_cached_digests():
        return {path.stem for path in cache.directory.iterdir()}

    for last_used, source in enumerate([red, green, blue]):
        cache.fill([source])
        os.utime(path := cache.directory / f"{source.digest}.safetensors", (last_used, last_used))
    monkeypatch.setattr(image_features, "MAX_CACHE_BYTES", 3 * path.stat().st_size)
    cache.fill([red, yellow])
    assert list_cached_digests() == {red.digest, blue.digest, yellow.digest}
    monkeypatch.setattr(image_features, "MAX_CACHE_BYTES", 0)
    cache.fill([green])
    assert list_cached_digests() == {red.digest, green.digest, yellow.digest}


def test_deleted_cache_is_recomputed(cache, tmp_path):
    images = save_image(tmp_path / "a.bmp", "red")
    expected = cache(images)
    assert [path.stat().st_mode & 0o077 for path in cache.directory.iterdir()] == [0]
    shutil.rmtree(cache.directory)
    assert torch.equal(cache(images), expected)


def test_unwritable_cache_uses_fallback_directory(cache, tmp_path, monkeypatch):
    def raise_permission_error(*names):
        raise PermissionError

    monkeypatch.setattr(huggingface_hub, "cached_assets_path", raise_permission_error)
    fallback = FeatureCache(cache.encoder, cache.processor, False, tmp_path / "fallback")
    images = save_image(tmp_path / "a.bmp", "red")
    assert torch.equal(fallback(images), cache(images))
    assert len([*(tmp_path / "fallback").rglob("*.safetensors")]) == 1
