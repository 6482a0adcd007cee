"""Captioning: describe an image in a sentence."""

import math
import os
import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.batching import image_features
from hf_gpt1_lstm.batching.collators import Batch
from hf_gpt1_lstm.batching.micro_batches import get_micro_batch_tokens, split_micro_batches
from hf_gpt1_lstm.batching.samplers import BatchSampler, CaptionBatchSampler
from hf_gpt1_lstm.data.readers.captions import CaptionedImages, read_captioned_images, read_images
from hf_gpt1_lstm.data.readers.images import ImageSource
from hf_gpt1_lstm.data.readers.rows import Rows, report_truncation
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference import decoding
from hf_gpt1_lstm.inference.decoding import Hypothesis, InferenceConfig
from hf_gpt1_lstm.inference.results import Alignment
from hf_gpt1_lstm.loading.embeddings import initialize_output_bias
from hf_gpt1_lstm.loading.model_source import ModelSource
from hf_gpt1_lstm.loading.pretrained import DataFormat, get_data_format
from hf_gpt1_lstm.loading.vision_backbone import BackboneSource, load_image_processor, resolve_captioner_source
from hf_gpt1_lstm.models.configuration_captioner import ImageCaptionerConfig
from hf_gpt1_lstm.models.kernels_linear import use_prepacked_weights
from hf_gpt1_lstm.models.modeling_captioner import ImageCaptionerForConditionalGeneration as Captioner
from hf_gpt1_lstm.models.processing_captioner import ImageCaptionerProcessor
from hf_gpt1_lstm.plots.attention import create_plot_paths, crop_to_backbone_input, draw_attention
from hf_gpt1_lstm.tasks import base
from hf_gpt1_lstm.tasks.base import DataSplits, EncodedDataset, Metrics, Record, RunConfig, Task
from hf_gpt1_lstm.tokenization.encoding import encode_texts
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import select_device, should_use_bf16
from hf_gpt1_lstm.utils.messages import format_argument

DEFAULT_MAX_LENGTH = 128  # of a caption, in tokens
CALIBRATION_IMAGE_COUNT = 1024
TOKENS_PER_IMAGE = 384  # an unfrozen backbone's activations for one image take about the memory of so many tokens

type FeatureExtractor = Callable[[Sequence[ImageSource]], Tensor]
# A training row has the fields `image`, `caption` and `ids`.
type Dataset = EncodedDataset[Rows, CaptionedImages, ImageCaptionerProcessor]


class Captioning(Task[CaptionedImages, ImageCaptionerProcessor, Captioner]):
    name = "captioning"
    auto_class = AutoModelForImageTextToText
    default_model = "lstm"
    metric_for_best_model = "cider"
    pipeline_tag = "image-to-text"
    pipeline_name = "image-captioning"
    usage = 'print(hf_gpt1_lstm.predict(name, ["photo.jpg"])[0]["prediction"])'
    writes_text = True

    def supports_model(self, config: PreTrainedConfig, class_name: str) -> bool:
        return isinstance(config, ImageCaptionerConfig)

    def resolve_model_source(self, name: str | os.PathLike) -> ModelSource:
        return resolve_captioner_source(name)

    def load_tokenizer(self, name: str | os.PathLike) -> ImageCaptionerProcessor:
        return ImageCaptionerProcessor(load_image_processor(name), super().load_tokenizer(name))

    def load_examples(
        self, source: DataSource, split: str, saved: DataFormat, settings: TrainingConfig | None
    ) -> CaptionedImages:
        return read_captioned_images(source.data, source.get_options(split, saved.get("columns")))

    def load_inputs(self, source: DataSource, config: PreTrainedConfig) -> Rows:
        return read_images(source.data, source.get_options("test", get_data_format(config).get("columns")))

    def list_inputs(self, examples: CaptionedImages) -> list[str]:
        return [image.digest for image in examples.images]

    def list_texts(self, examples: CaptionedImages) -> list[str]:
        return [caption for captions in examples.captions for caption in captions]

    def get_defaults(self, model_source: ModelSource) -> dict[str, Any]:
        defaults = {"epochs": 8, "min_steps": 300, "batch_size": 48, "adam_beta2": 0.98, "weight_decay": 0.25}
        defaults |= {"warmup_share": 0.03, "decay_start": 0.4, "average_start": 0.4}
        if not isinstance(model_source, BackboneSource):
            return defaults | {"learning_rate": 5e-4}
        decoder = {"cell": model_source.cell, "hidden_size": 256, "dropout": 0.35, "label_smoothing": 0.1}
        return defaults | decoder | {"learning_rate": 5e-3}

    def check_settings(self, run_config: RunConfig) -> None:
        for name in {"vision_config", "feature_size"} & run_config.config_fields.keys():
            raise InputError(f"{name} follows from the backbone. Select another with {format_argument('model')}.")

    def build_tokenizer(self, run_config: RunConfig, examples: CaptionedImages) -> ImageCaptionerProcessor:
        tokenizer = super().build_tokenizer(run_config, examples)
        return ImageCaptionerProcessor(load_image_processor(run_config.model_source.name), tokenizer)

    def encode_dataset(
        self, run_config: RunConfig, splits: DataSplits[CaptionedImages], processor: ImageCaptionerProcessor
    ) -> Dataset:
        model_source, tokenizer, train, valid = run_config.model_source, processor.tokenizer, splits.train, splits.valid
        config = self._build_config(run_config, tokenizer, {"data_format": DataFormat(columns=train.columns)})
        rows, truncated_count = encode_captions(tokenizer, train, run_config.settings.max_length or DEFAULT_MAX_LENGTH)
        if model_source.pretrained_vocab_size:
            text_ids = [token for ids in rows.values["ids"] for token in ids[:-1]]
            model_source.require_known_text(train.name, text_ids.count(tokenizer.unk_token_id), len(text_ids))
        for image in () if config.freeze_backbone else (*valid.images, *train.images):
            image.read()  # detects a damaged image before training, as caching the features does

        # The stored fingerprint format ends every caption with the end token, truncated or not.
        terminated = [[*ids[:-1], tokenizer.eos_token_id] for ids in rows.values["ids"]]
        digests = [image.digest for image in (*rows.values["image"], *valid.images)]
        summary = {"training images": len(train), "training captions": len(rows), "validation images": len(valid)}
        summary |= {"truncated captions": truncated_count, "vocabulary entries": len(tokenizer)}
        return EncodedDataset(rows, valid, processor, config, (digests, terminated, valid.captions), summary)

    def build_model(self, run_config: RunConfig, dataset: Dataset) -> Captioner:
        model, model_source = super().build_model(run_config, dataset), run_config.model_source
        tokenizer, captions = dataset.tokenizer.tokenizer, dataset.train.values["ids"]
        self._update_generation_config(model_source, model, tokenizer, max(map(len, captions)))
        counts = torch.tensor([token for ids in captions for token in ids]).bincount(minlength=model.config.vocab_size)
        initialize_output_bias(model.lm_head.bias, counts, slice(model_source.pretrained_vocab_size, None), smoothing=1)

        model.to(select_device(run_config.settings.device)).eval()
        if not model_source.pretrained_vocab_size:
            images = _list_distinct_images(dataset.train.values["image"])
            sample = random.Random(run_config.settings.seed).sample(images, min(len(images), CALIBRATION_IMAGE_COUNT))
            extract_features = _build_feature_extractor(run_config, dataset, model, is_training=True)
            model.encoder.calibrate(extract_features(sample).to(model.device))
        return model

    def build_from_texts(self, run_config: RunConfig, texts: list[str]) -> tuple[Any, ImageCaptionerProcessor]:
        model_source = run_config.model_source
        tokenizer = model_source.build_tokenizer(texts, run_config.settings)
        model = model_source.build_model(self.auto_class, self._build_config(run_config, tokenizer, {}))
        caption_length = max(map(len, encode_texts(tokenizer, texts)), default=0) + 1
        self._update_generation_config(model_source, model, tokenizer, min(caption_length, DEFAULT_MAX_LENGTH))
        return model, ImageCaptionerProcessor(load_image_processor(model_source.name), tokenizer)

    def _build_config(self, run_config: RunConfig, tokenizer: TokenizersBackend, fields: dict[str, Any]) -> Any:
        """A new tokenizer also gets its end token."""
        model_source = run_config.model_source
        token_ids = {} if model_source.pretrained_vocab_size else decoding.add_end_token(tokenizer)
        overrides = run_config.config_fields | fields | {"task_format": self.name} | token_ids
        return model_source.build_config(tokenizer, {"freeze_backbone": True}, overrides)

    def _update_generation_config(
        self, model_source: ModelSource, model: PreTrainedModel, tokenizer: TokenizersBackend, caption_length: int
    ) -> None:
        saved_length = decoding.load_saved_generation_config(model_source, self.name).max_new_tokens or 0
        special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        model.generation_config.update(  # saved with the model, so that `generate` and pipelines match `predict`
            do_sample=False,
            num_beams=5,
            length_penalty=0.5,
            max_new_tokens=max(saved_length, caption_length + 1),
            suppress_tokens=sorted({*tokenizer.all_special_ids, *special_ids} - {tokenizer.eos_token_id}),
            begin_suppress_tokens=[tokenizer.eos_token_id],
        )

    def build_batch_sampler(self, run_config: RunConfig, dataset: Dataset, model: Captioner) -> BatchSampler:
        images, captions = dataset.train.values["image"], dataset.train.values["ids"]
        extract_features = _build_feature_extractor(run_config, dataset, model, is_training=True)

        def collate_images(batch_images: Sequence[ImageSource]) -> Batch:
            if model.config.freeze_backbone:
                return {"image_features": extract_features(batch_images)}
            return {"pixel_values": image_features.preprocess_images(dataset.tokenizer, batch_images)}

        row_tokens = max(map(len, captions)) + (0 if model.config.freeze_backbone else TOKENS_PER_IMAGE)
        max_rows = max(get_micro_batch_tokens(run_config.settings) // row_tokens, 1)
        return CaptionBatchSampler(images, captions, collate_images, max_rows, run_config.settings)

    def build_validator(self, run_config: RunConfig, dataset: Dataset, model: Captioner) -> Callable[[], Metrics]:
        extractor = _build_feature_extractor(run_config, dataset, model, is_training=False)
        generate = partial(_generate_captions, model, dataset.tokenizer, dataset.valid.images, InferenceConfig())
        return lambda: _compare_captions(generate(extractor), dataset.valid)

    def compute_fingerprint(self, dataset: Dataset, model: Captioner) -> str:
        backbone_digest = image_features.compute_backbone_digest(model.encoder, dataset.tokenizer)
        return base.compute_json_digest([dataset.fingerprint_data, backbone_digest])

    def compute_metrics(
        self, model: Captioner, processor: ImageCaptionerProcessor, data: CaptionedImages, inference: InferenceConfig
    ) -> Metrics:
        return _compare_captions(_generate_captions(model, processor, data.images, inference), data)

    def compute_predictions(
        self, model: Captioner, processor: ImageCaptionerProcessor, rows: Rows, inference: InferenceConfig
    ) -> list[Record]:
        paths = [] if inference.plots is None else create_plot_paths(inference.plots, len(rows), inference.plot_format)
        images = rows.values["image"]
        results_by_digest = _generate_captions(model, processor, _list_distinct_images(images), inference)
        results = [results_by_digest[image.digest] if image else [Hypothesis("", [], True)] for image in images]
        records = [
            {"image": image.name if image else ""} | decoding.build_prediction_record(hypotheses, inference)
            for image, hypotheses in zip(images, results, strict=True)
        ]
        if inference.alignment or paths:
            alignments = [_build_alignment(processor, i, best) for i, (best, *_) in zip(images, results, strict=True)]

            def draw_plot(index: int, fonts: list[str]) -> None:
                image, alignment = _load_crop(processor, images[index]), alignments[index]
                draw_attention(paths[index], image, alignment["target"], torch.tensor(alignment["weights"]), fonts)

            base.add_alignments(records, alignments, inference, paths, draw_plot)
        return records


def encode_captions(tokenizer: TokenizersBackend, examples: CaptionedImages, max_length: int) -> tuple[Rows, int]:
    """A row for each caption, and the count of truncated ones. Those have no end token, so none is learned early."""
    rows = Rows(examples.name, {"image": [], "caption": []})
    for image, captions in zip(examples.images, examples.captions, strict=True):
        for number, caption in enumerate(captions, 1):
            rows.append((f"{image.name}, caption", number), (image, caption))
    sequences = tokenizer(rows.values["caption"])["input_ids"]
    rows.values["ids"] = [ids[: max_length + 1] for ids in sequences]
    return rows, report_truncation(rows, (len(ids) > max_length + 1 for ids in sequences), max_length)


def _list_distinct_images(images: Iterable[ImageSource | None]) -> list[ImageSource]:
    return list({image.digest: image for image in images if image}.values())


def _build_feature_extractor(
    run_config: RunConfig, dataset: Dataset, model: Captioner, is_training: bool
) -> FeatureExtractor:
    """A filled cache if the backbone is frozen, or else the backbone. Validation is in fp32, as `evaluate` is."""
    if not model.config.freeze_backbone:
        return partial(image_features.compute_features, model.encoder, dataset.tokenizer)
    use_bf16 = is_training and should_use_bf16(run_config.settings.precision, model.device)
    images = _list_distinct_images(dataset.train.values["image"]) if is_training else dataset.valid.images
    return image_features.FeatureCache(model.encoder, dataset.tokenizer, use_bf16, run_config.temporary_directory).fill(
        images
    )


def _generate_captions(
    model: Captioner,
    processor: ImageCaptionerProcessor,
    images: list[ImageSource],
    inference: InferenceConfig,
    extract_features: FeatureExtractor | None = None,
) -> dict[str, list[Hypothesis]]:
    """The hypotheses of each of the distinct `images`, by digest and in order."""
    if not hasattr(processor, "image_processor"):
        raise InputError("A captioner needs its processor, not only a tokenizer. Load it with AutoProcessor.")
    extract_features = extract_features or partial(image_features.compute_features, model.encoder, processor)
    batch_size = inference.batch_size or max(1, 256 // decoding.get_beam_count(model, inference))
    limit = model.generation_config.max_new_tokens or DEFAULT_MAX_LENGTH
    results = []
    with torch.no_grad(), use_prepacked_weights(model):  # checked once here, and not by each batch's `generate`
        for batch_images in split_micro_batches(images, batch_size):
            encoder_outputs = model.encoder(image_features=extract_features(batch_images).to(model.device))
            results += decoding.decode(
                model, processor.tokenizer, {"encoder_outputs": encoder_outputs}, inference, limit
            )
    return {image.digest: hypotheses for image, hypotheses in zip(images, results, strict=True)}


def _compare_captions(results: dict[str, list[Hypothesis]], examples: CaptionedImages) -> Metrics:
    from hf_gpt1_lstm.metrics import compute_metric, generation

    return compute_metric(generation.CaptionQuality, [best.text for best, *_ in results.values()], examples.captions)


def _load_crop(processor: ImageCaptionerProcessor, image: ImageSource) -> np.ndarray:
    return crop_to_backbone_input(image.read(), processor.image_processor)


def _build_alignment(processor: ImageCaptionerProcessor, image: ImageSource, best: Hypothesis) -> dict[str, list]:
    if (attention := best.attention) is None:
        return {"target": [], "weights": []}
    weights = attention.unflatten(1, (math.isqrt(attention.shape[1]),) * 2)  # (tokens, grid rows, grid columns)
    alignment = Alignment(target=decoding.decode_tokens(processor.tokenizer, best.ids), weights=weights.tolist())
    alignment.load_image = partial(_load_crop, processor, image)
    return alignment
