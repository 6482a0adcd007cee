import io

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from hf_gpt1_lstm.data.readers import images
from hf_gpt1_lstm.data.readers.images import ImageSource
from hf_gpt1_lstm.errors import InputError


def encode_image(image, image_format="PNG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return ImageSource("photo", file.getvalue())


@pytest.mark.parametrize(
    ("mode", "color", "image_format", "options", "expected"),
    [
        ("L", 90, "JPEG", {}, (90, 90, 90)),
        ("1", 1, "BMP", {}, (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", {}, (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "PNG", {}, (0, 0, 0)),
        ("RGBA", (255, 0, 0, 128), "WEBP", {"lossless": True}, (255, 0, 0)),
        ("LA", (90, 0), "PNG", {}, (90, 90, 90)),
        ("I;16", 0, "PNG", {}, (0, 0, 0)),
        ("I;16", 200, "PNG", {}, (1, 1, 1)),
        ("I;16", 257 * 90, "PNG", {}, (90, 90, 90)),
        ("I;16", 200, "PPM", {}, (1, 1, 1)),
        ("I", 90, "TIFF", {}, (90, 90, 90)),
        ("F", 0.5, "TIFF", {}, (128, 128, 128)),
    ],
)
def test_every_mode_converts_to_rgb(mode, color, image_format, options, expected):
    image = encode_image(Image.new(mode, (8, 8), color), image_format, **options).read()
    assert image.getpixel((4, 4)) == pytest.approx(expected, abs=2)


def test_sixteen_bit_grayscale_is_not_clipped():
    image = encode_image(Image.fromarray(np.array([[0, 257 * 100, 65535]], dtype=np.uint16))).read()
    assert np.asarray(image)[0, :, 0].tolist() == [0, 100, 255]


def test_exif_orientation_is_applied():
    upright = np.random.default_rng(0).integers(0, 255, (6, 4, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera lay on its side
    assert np.array_equal(encode_image(Image.fromarray(np.rot90(upright)), exif=exif).read(), upright)


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"%!PS-Adobe-3.0 EPSF-3.0\n"])
def test_non_image_error_names_file(tmp_path, content):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.jpg is not an image"):
        ImageSource("a.jpg", tmp_path / "a.jpg").digest  # noqa: B018


@pytest.mark.parametrize(
    ("size", "message"),
    [((12_000, 11_000), f"{images.MAX_PIXELS:,} pixels"), ((10**5, 10**5), "limit"), ((1, 500), "100 times")],
)
def test_oversized_image_is_rejected_from_header(size, message):
    with pytest.raises(InputError, match=message):
        ImageSource("photo", b"P6 %d %d 255 " % size).read()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_match_upstream_load_image(mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (6, 4, 4), dtype=np.uint8)).convert(mode)
    assert np.array_equal(encode_image(image).read(), load_image(image.convert("RGBA")))


@pytest.mark.parametrize("gray_level", [0, 255])
def test_drawing_in_the_alpha_channel_stays_visible(gray_level):
    image = Image.fromarray(np.array([[[gray_level, 255], [gray_level, 0]]], dtype=np.uint8))
    assert np.asarray(encode_image(image).read())[0, :, 0].tolist() == [gray_level, 255 - gray_level]
