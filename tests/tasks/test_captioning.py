import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from tiny_images import COLORS, SETTINGS, VIT, feature_cache, image, save_backbone, save_table  # noqa: F401
from typer.testing import CliRunner

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.batching.samplers import CaptionBatchSampler
from hf_gpt1_lstm.cli.main import app
from hf_gpt1_lstm.data.readers.captions import CaptionedImages
from hf_gpt1_lstm.data.readers.images import ImageSource
from hf_gpt1_lstm.loading import vision_backbone
from hf_gpt1_lstm.models.modeling_captioner import ImageEncoder
from hf_gpt1_lstm.tasks.captioning import encode_captions

CAPTIONS = [f"A plain {color} square." for color in COLORS]


@pytest.fixture(scope="module", params=["resnet", "dinov2"])
def run(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("captioner")
    backbone = save_backbone(root / "backbone", request.param)
    settings = SETTINGS | {"max_steps": 200, "eval_steps": 200, "learning_rate": 2e-2, "feature_dropout": 0.1}
    valid = save_table(root / "valid", 4, seed=1)
    result = ours.train("captioning", save_table(root / "train"), root / "out", valid, backbone, **settings)
    backbone.rename(root / "moved")  # the saved model must not depend on it
    return result


@pytest.fixture
def train(tmp_path):
    table, backbone = save_table(tmp_path / "data", 8), save_backbone(tmp_path / "backbone")

    def train(out="out", model=backbone, **settings):
        return ours.train("captioning", table, tmp_path / out, model=model, **SETTINGS | {"max_steps": 2} | settings)

    return train


@pytest.fixture
def computed(monkeypatch):
    """How many images each call of the backbone saw."""
    counts, original_function = [], ImageEncoder.extract_features
    monkeypatch.setattr(
        ImageEncoder,
        "extract_features",
        lambda self, pixels: counts.append(len(pixels)) or original_function(self, pixels),
    )
    return counts


def test_captions_follow_the_image(run):
    images = [image(color, 77) for color in COLORS]
    for options in ({}, {"batch_size": 1}, {"beams": 1}, {"precision": "bf16"}):
        assert [record["prediction"] for record in ours.predict(run, images, **options)] == CAPTIONS
    assert ours.evaluate(run, run.out.parent / "valid") == run.metrics
    assert run.metrics["bleu"] == pytest.approx(100)


def test_saved_directory_is_self_contained_with_unchanged_backbone(run):
    processor = transformers.AutoProcessor.from_pretrained(run.out)
    model = transformers.AutoModelForImageTextToText.from_pretrained(run.out)
    inputs = processor(images=image("blue"), return_tensors="pt")
    assert processor.batch_decode(model.generate(**inputs), skip_special_tokens=True) == [CAPTIONS[2]]
    alone = transformers.AutoImageProcessor.from_pretrained(run.out)(image("blue"), return_tensors="pt")
    assert torch.equal(alone["pixel_values"], inputs["pixel_values"])
    assert len(transformers.AutoTokenizer.from_pretrained(run.out)) == model.config.vocab_size
    original = transformers.AutoModel.from_pretrained(run.out.parent / "moved")
    torch.testing.assert_close(model.encoder.backbone.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert not any(str(run.out.parent).encode() in file.read_bytes() for file in run.out.iterdir())


def test_upstream_pipeline_generates_caption(run):
    pipe = transformers.pipeline("image-text-to-text", model=str(run.out))
    assert pipe(image("green"), text="")[0]["generated_text"] == CAPTIONS[1]


def test_predict_command_accepts_image_or_directory(run):
    directory = run.out.parent / "valid"
    for data, expected in ((directory / "01.png", CAPTIONS[1:2]), (directory, CAPTIONS)):
        result = CliRunner().invoke(app, ["predict", str(run.out), str(data), "--json"], catch_exceptions=False)
        assert [json.loads(line)["prediction"] for line in result.stdout.splitlines()] == expected


def test_predict_keeps_row_order_with_n_best_alignments_and_plots(run, tmp_path):
    photo = str(run.out.parent / "valid/00.png")
    options = {"n_best": 2, "alignment": True, "plots": tmp_path, "plot_format": "svg"}
    first, blank, again = ours.predict(run, [photo, "", photo], **options)
    assert first["prediction"] == again["prediction"] == first["n_best"][0]["text"] == CAPTIONS[0]
    assert blank["prediction"] == blank["plot"] == "" and blank.keys() == first.keys()
    words, weights = first["alignment"]["target"], torch.tensor(first["alignment"]["weights"])
    torch.testing.assert_close(weights.sum(dim=(1, 2)), torch.ones(len(words)))
    assert ">red<" in (tmp_path / "1.svg").read_text()
    assert Image.open(ours.predict(run, photo, plots=tmp_path)[0]["plot"]).format == "PNG"


def test_continued_training_keeps_captions(run, tmp_path):
    later = ours.train("captioning", run.out.parent / "train", tmp_path, model=run.out, max_steps=1)
    assert ours.predict(later, [image("red")])[0]["prediction"] == CAPTIONS[0]


def test_features_are_computed_once_and_never_stale(train, computed, tmp_path, feature_cache):  # noqa: F811
    def count_computed_images(**settings):
        computed.clear()
        train(overwrite=True, **settings)
        return sum(computed)

    shutil.rmtree(feature_cache)
    assert count_computed_images(max_steps=9) == 8
    assert count_computed_images() == 0
    image("blue", 99).save(tmp_path / "data/03.png")
    assert count_computed_images() == 1
    for file in feature_cache.rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-5])
    assert count_computed_images() == 8
    assert count_computed_images(grid_size=2) == 8
    save_backbone(tmp_path / "backbone", seed=1)
    assert count_computed_images() == 8
    transformers.ConvNextImageProcessorPil(size=32, image_mean=[0, 0, 0]).save_pretrained(tmp_path / "backbone")
    assert count_computed_images() == 8


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resumed_run_equals_uninterrupted_run(train, computed, monkeypatch, precision):
    settings = {"max_steps": 6, "save_steps": 2, "eval_steps": 6, "precision": precision}
    original_function = CaptionBatchSampler.get_batch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            CaptionBatchSampler,
            "get_batch",
            lambda self, step, _: 1 / 0 if step == 5 else original_function(self, step),
        )
        train("resumed", **settings)
    computed.clear()
    runs = train("resumed", **settings), train("whole", **settings)
    assert not computed
    torch.testing.assert_close(*(load_file(run.out / "model.safetensors") for run in runs), atol=0, rtol=0)


def test_unfrozen_backbone_is_updated(train, tmp_path):
    model = ours.ImageCaptionerForConditionalGeneration.from_pretrained(train(freeze_backbone="false").out)
    original = transformers.AutoModel.from_pretrained(tmp_path / "backbone")
    assert not any(map(torch.equal, model.encoder.backbone.parameters(), original.parameters(), strict=False))


def test_captions_of_one_image_stay_in_one_split(train):
    summary = json.loads((train(valid_share=0.25).out / "run.json").read_text())["summary"]
    assert [summary[name] for name in ("training images", "training captions", "validation images")] == [6, 12, 2]


def test_cell_name_selects_default_backbone(train, tmp_path, monkeypatch):
    monkeypatch.setattr(vision_backbone, "DEFAULT_BACKBONE", str(tmp_path / "backbone"))
    assert transformers.AutoConfig.from_pretrained(train(model="gru").out).cell == "gru"


@pytest.mark.parametrize(
    "config",
    [
        transformers.CLIPConfig(
            vision_config=VIT, text_config={"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1}
        ),
        transformers.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 1], window_size=2),
        transformers.MobileNetV2Config(depth_multiplier=0.1),
    ],
    ids=lambda config: config.model_type,
)
def test_other_backbone_types_train_and_predict(train, tmp_path, config):
    run = train(model=save_backbone(tmp_path / "other", config))
    assert ours.predict(run, [image("red")])[0]["prediction"]


def test_invalid_model_and_damaged_image_raise_input_error(train, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    for model in ("gpt1", tmp_path / "bert"):
        with pytest.raises(ours.InputError, match="is not a vision model"):
            train(model=model)
    damaged = tmp_path / "data/05.png"
    damaged.write_bytes(damaged.read_bytes()[:500])
    for frozen in (True, False):
        with pytest.raises(ours.InputError, match=r"05\.png cannot be read"):
            train(freeze_backbone=frozen)
    (tmp_path / "backbone/preprocessor_config.json").unlink()
    with pytest.raises(ours.InputError, match="No image processor"):
        train()


def test_unfrozen_vision_transformer_uses_scaled_learning_rate_and_resumes(train, tmp_path, monkeypatch):
    backbone = save_backbone(tmp_path / "dinov2", "dinov2")  # it saves its tensors under other names
    settings = {"model": backbone, "freeze_backbone": False, "max_steps": 4, "save_steps": 2, "device": "cpu"}
    whole = load_file(train("whole", **settings).out / "model.safetensors")
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        original_function = CaptionBatchSampler.get_batch
        patch.setattr(
            CaptionBatchSampler, "get_batch", lambda self, step, _: [original_function(self, step)][step // 3]
        )
        train("resumed", **settings)
    resumed = load_file(train("resumed", **settings).out / "model.safetensors")
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)

    before = transformers.AutoModel.from_pretrained(backbone).state_dict()
    after = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "whole").encoder.backbone.state_dict()
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 1e-3


def test_truncated_captions_are_counted_and_the_first_is_named(train, caplog):
    run = train(max_length=2)
    summary = json.loads((run.out / "run.json").read_bytes())["summary"]
    count = summary["training captions"]
    assert summary["truncated captions"] == count
    assert f"{count} of {count} rows were truncated to 2 tokens" in caplog.text and ".png, caption 1." in caplog.text


@pytest.mark.parametrize("subdirectory", [".", "plots"])
def test_plots_are_not_read_back(run, tmp_path, subdirectory):
    image("red").save(tmp_path / "a.png")
    first, second = (ours.predict(run, tmp_path, plots=tmp_path / subdirectory) for _ in range(2))
    assert first == second and len(first) == 1
    with pytest.raises(ours.InputError, match="is a plot"):
        ours.predict(run, first[0]["plot"])


def test_predict_keeps_table_columns(run):
    rows = [{"id": 7, "image": image("red")}, {"id": 8, "image": None}]
    records = ours.predict(run, rows)
    assert [(item["id"], item["prediction"]) for item in records] == [(7, CAPTIONS[0]), (8, "")]
    assert list(records[0]) == ["id", "image", "prediction"]


def test_upstream_pipeline_matches_predict_on_transparent_and_rotated_images(run, tmp_path):
    pipe = transformers.pipeline("image-text-to-text", model=str(run.out))
    transparent, exif = image("blue"), Image.Exif()
    transparent.putalpha(0)
    transparent.save(tmp_path / "a.png")
    exif[0x0112] = 6
    Image.fromarray(np.hstack([image("red"), image("green")])).save(tmp_path / "b.png", exif=exif)
    for path in map(str, sorted(tmp_path.iterdir())):
        for item in (path, Image.open(path)):
            assert pipe(item, text="")[0]["generated_text"] == ours.predict(run, [item])[0]["prediction"]


def test_validation_images_are_dropped_from_training(train, tmp_path):
    run = train(valid=save_table(tmp_path / "copies", 3))
    summary = json.loads((run.out / "run.json").read_text())["summary"]
    assert (summary["training images"], summary["validation images"]) == (5, 3)


def test_truncated_caption_has_no_end_token(run):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.out)
    examples = CaptionedImages("data", [ImageSource("red", image("red"))], [["A", "A " * 20]])
    short, long = encode_captions(tokenizer, examples, 4)[0].values["ids"]
    assert short[-1] == tokenizer.eos_token_id and tokenizer.eos_token_id not in long


def test_continued_training_writes_new_words_and_keeps_max_new_tokens(train, tmp_path):
    first = train(vocabulary="word")
    rows = [(image("red", seed), "Scarlet") for seed in range(12)]
    later = ours.train(
        "captioning", rows, tmp_path / "later", model=first.out, max_steps=30, eval_steps=30, learning_rate=0.05
    )
    assert ours.predict(later, [image("red")])[0]["prediction"] == "Scarlet"
    assert len({ours.load_model(item.out).generation_config.max_new_tokens for item in (first, later)}) == 1
