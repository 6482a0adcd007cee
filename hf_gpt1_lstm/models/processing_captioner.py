"""The captioner's processor: the backbone's image processor, and the tokenizer of the captions."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps
from transformers import BatchFeature, ProcessorMixin

DEFAULT_PADDED_LENGTH = 128  # for padding="max_length", unless the tokenizer's limit is lower
TOKENIZER_OPTIONS = ("padding", "truncation", "max_length", "pad_to_multiple_of")


def upright_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation and drop the alpha channel, as transformers' pipelines do before any processor runs.

    The result differs from theirs only where that conversion erases the content.
    """
    is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # `convert` would clip at 255
        gray = np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(0, 65535)
        # 32-bit modes declare no range, so they get the smallest conventional one that fits.
        full_scale = 65535 if is_16_bit or gray.max() > 255 else 1 if image.mode == "F" and gray.max() <= 1 else 255
        image = Image.fromarray((gray * (255 / full_scale)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        colors, alpha = np.split(np.asarray(image.getextrema()), [3])  # each channel's minimum and maximum
        if np.ptp(alpha) and not np.ptp(colors, axis=1).any():  # the alpha channel holds all of the content
            background = "white" if np.mean(colors) < 128 else "black"
            image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image.convert("RGB")


def _convert_images(images: Any) -> Any:
    if isinstance(images, list | tuple):
        return [_convert_images(image) for image in images]
    return upright_rgb(images) if isinstance(images, Image.Image) else images


class ImageCaptionerProcessor(ProcessorMixin):
    _auto_class: Any = "AutoProcessor"  # so that saving copies this file

    def __init__(self, image_processor: Any, tokenizer: Any, **kwargs: Any) -> None:
        super().__init__(image_processor, tokenizer, **kwargs)

    def __call__(
        self,
        images: Any = None,
        text: str | list[str] | None = None,
        return_tensors: Any = "pt",
        text_target: str | list[str] | None = None,
        **kwargs: Any,
    ) -> BatchFeature:
        """`pixel_values` for `images`, `labels` for `text_target`, and three values for `text`.

        `input_ids`, with their `attention_mask`, are the text and the end token, and can serve as labels.
        `decoder_input_ids` are the start token and the text, which `generate` continues. The image-text-to-text
        pipeline requires `text`, which may be empty.
        """
        options = {name: kwargs.pop(name) for name in TOKENIZER_OPTIONS if name in kwargs}
        if images is None and text_target is None and not options:
            raise ValueError("A captioner needs images. Call the processor as processor(images=...).")
        inputs = {}
        if images is not None:
            inputs["pixel_values"] = self.image_processor(_convert_images(images), **kwargs)["pixel_values"]
        row_count = len(inputs.get("pixel_values", [None]))
        if text is not None:
            inputs |= self._encode_captions([text] * row_count if isinstance(text, str) else text, **options)
            inputs["decoder_input_ids"] = [[self.tokenizer.bos_token_id, *ids[:-1]] for ids in inputs["input_ids"]]
        if text_target is not None:
            texts = [text_target] * row_count if isinstance(text_target, str) else text_target
            targets = self._encode_captions(texts, **options)
            inputs["labels"] = np.where(targets["attention_mask"], targets["input_ids"], -100).tolist()
            if not any([text] if isinstance(text, str) else text or ()):
                inputs.pop("decoder_input_ids", None)  # the model derives them from the labels
        return BatchFeature(inputs, tensor_type=return_tensors)

    def _encode_captions(
        self,
        texts: list[str],
        padding: Any = True,
        truncation: Any = False,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> dict[str, list]:
        """Rows of one length, each with the end token and then padding."""
        tokenizer, is_fixed_length = self.tokenizer, padding == "max_length"
        max_length = max_length or min(tokenizer.model_max_length, DEFAULT_PADDED_LENGTH)
        text_length = max_length - 1 if truncation or is_fixed_length else None
        rows = tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        rows = [[*ids[:text_length], tokenizer.eos_token_id] for ids in rows]
        options = {"padding": "max_length", "max_length": max_length} if is_fixed_length else {"padding": True}
        options |= {"pad_to_multiple_of": pad_to_multiple_of, "padding_side": "right"}
        return dict(tokenizer.pad({"input_ids": rows}, return_attention_mask=True, **options))

    def post_process_image_text_to_text(
        self, generated_outputs: Any, skip_special_tokens: bool = True, **kwargs: Any
    ) -> list[str]:
        texts = self.tokenizer.batch_decode(generated_outputs, skip_special_tokens=skip_special_tokens, **kwargs)
        return [text.strip() for text in texts]
