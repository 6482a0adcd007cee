"""The captioner's config shares its `vision_config` with the backbone."""

import pytest
import tiny_images
import transformers

import hf_gpt1_lstm


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_loaded_backbone_keeps_its_attention_kernel(implementation, tmp_path):
    backbone = transformers.AutoModel.from_config(tiny_images.vision_config("vit"), attn_implementation=implementation)
    config = hf_gpt1_lstm.ImageCaptionerConfig(
        vision_config=backbone.config, vocab_size=9, embedding_size=8, hidden_size=8
    )
    model = hf_gpt1_lstm.ImageCaptionerForConditionalGeneration(config, backbone)
    assert backbone.config._attn_implementation == implementation
    model.save_pretrained(tmp_path)
    for requested, expected in {None: "sdpa", "eager": "eager"}.items():
        loaded = type(model).from_pretrained(tmp_path, attn_implementation=requested)
        assert loaded.encoder.backbone.config._attn_implementation == expected
