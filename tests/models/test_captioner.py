import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_images import VIT, vision_config

from hf_gpt1_lstm import ImageCaptionerConfig, ImageCaptionerForConditionalGeneration
from hf_gpt1_lstm.models.modeling_captioner import compute_feature_map

PIXELS = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([[4, 5, 6, 7, 2], [8, 2, -100, -100, -100], [9, 3, 4, 2, -100]])
TOKENS = torch.tensor([[1, 4, 5, 6], [1, 8, 3, 3], [1, 9, 9, 7]])


@pytest.fixture(params=["resnet", "dinov2"])
def build(request):
    def build(**fields):
        torch.manual_seed(0)
        sizes = {"vocab_size": 11, "embedding_size": 8, "hidden_size": 12, "attention_size": 6, "grid_size": 2}
        fields = sizes | {"dropout": 0, "feature_dropout": 0, "freeze_backbone": True} | fields
        config = ImageCaptionerConfig(vision_config=vision_config(request.param), **fields)
        model = ImageCaptionerForConditionalGeneration(config).eval()
        model.encoder.calibrate(model.encoder.extract_features(PIXELS))
        return model

    return build


def test_save_and_load_give_equal_outputs_and_a_frozen_backbone(build, tmp_path):
    model = build()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert torch.equal(loaded(PIXELS, TOKENS).logits, model(PIXELS, TOKENS).logits)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert not any(parameter.requires_grad for parameter in loaded.encoder.backbone.parameters())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_outputs_are_independent_of_batch(build, training, frozen):
    model = build(freeze_backbone=frozen).train(training)
    unbatched = torch.cat([model(PIXELS[[row]], TOKENS[[row]]).logits for row in range(3)])
    torch.testing.assert_close(model(PIXELS, TOKENS).logits, unbatched, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fields", [{}, {"cell": "gru", "input_feeding": True}, {"cell": "rnn"}])
def test_cached_equals_uncached(build, fields):
    model, cache, steps = build(**fields), None, []
    for token in TOKENS.split(1, dim=1):
        output = model(PIXELS, token, cache=cache, use_cache=True)
        cache, steps = output.cache, [*steps, output.logits]
    torch.testing.assert_close(torch.cat(steps, dim=1), model(PIXELS, TOKENS).logits, atol=1e-5, rtol=1e-4)
    for beams in (1, 3):
        texts = [model.generate(PIXELS, num_beams=beams, max_new_tokens=5, use_cache=use) for use in (True, False)]
        assert torch.equal(*texts)


def test_outputs_are_causal_and_depend_on_the_image(build):
    model, changed = build(), TOKENS.clone()
    changed[:, 2:] = 10
    logits = model(PIXELS, TOKENS).logits
    torch.testing.assert_close(model(PIXELS, changed).logits[:, :2], logits[:, :2])
    assert not torch.allclose(model(PIXELS.roll(1, 0), TOKENS).logits, logits, atol=1e-3)


@pytest.mark.parametrize("training", [False, True])
def test_loss_is_cross_entropy_from_pixels_or_from_features(build, training):
    model = build()
    expected = F.cross_entropy(model(PIXELS, labels=LABELS).logits.flatten(0, 1), LABELS.flatten())
    model.train(training)
    torch.testing.assert_close(model(PIXELS, labels=LABELS).loss, expected)
    torch.testing.assert_close(
        model(image_features=model.encoder.extract_features(PIXELS), labels=LABELS).loss, expected
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_every_parameter_but_a_frozen_backbones_gets_a_gradient(build, frozen):
    model = build(freeze_backbone=frozen).train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model(PIXELS, labels=LABELS).loss.backward()
    assert {module.training for module in model.encoder.backbone.children()} == {not frozen}
    for name, parameter in model.named_parameters():
        if "mask_token" not in name:  # for DINOv2's own pretraining
            assert (parameter.grad is None) == (frozen and "backbone" in name), name
    torch.testing.assert_close(model.state_dict(), before)  # no running statistic has moved


def test_pretrained_backbone_keeps_its_weights():
    backbone = transformers.AutoModel.from_config(vision_config("resnet"))
    before = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}
    model = ImageCaptionerForConditionalGeneration(ImageCaptionerConfig(vision_config=backbone.config), backbone)
    torch.testing.assert_close(model.encoder.backbone.state_dict(), before)


@pytest.mark.parametrize(
    "config",
    [
        transformers.Dinov2Config(**VIT | {"num_hidden_layers": 0}),
        transformers.Dinov2WithRegistersConfig(**VIT | {"num_hidden_layers": 0}, num_register_tokens=9),
        transformers.ViTConfig(**VIT | {"num_hidden_layers": 0}),
    ],
    ids=lambda config: config.model_type,
)
def test_feature_map_preserves_patch_positions(config):
    backbone = transformers.AutoModel.from_config(config).eval()
    changed = PIXELS.clone()
    changed[:, :, 8:16, 24:32] += 1
    difference = (compute_feature_map(backbone, changed) - compute_feature_map(backbone, PIXELS)).abs().sum(dim=(0, 1))
    assert difference.nonzero().tolist() == [[1, 3]]


def test_upstream_trainer_trains_the_decoder_alone(build, tmp_path):
    model = build()
    backbone = {name: tensor.clone() for name, tensor in model.encoder.backbone.state_dict().items()}
    rows = [{"pixel_values": pixels, "labels": labels} for pixels, labels in zip(PIXELS, LABELS, strict=True)]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=10, learning_rate=2e-2, use_cpu=True)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.8 * before
    torch.testing.assert_close(model.encoder.backbone.state_dict(), backbone, atol=0, rtol=0)
