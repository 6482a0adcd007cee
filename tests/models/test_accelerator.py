"""The conformance checks on an accelerator, against the CPU."""

import pytest
import torch
from models import execution_modes
from models.execution_modes import ENCODER_DECODERS, GENERAL_MODES, LANGUAGE_MODELS, MODELS, build_batch, build_model

from hf_gpt1_lstm.models.batch_layout import create_batch_layout

DEVICE = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
pytestmark = pytest.mark.skipif(DEVICE is None, reason="no accelerator")


@pytest.fixture(autouse=True)
def disable_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")


@pytest.mark.parametrize("mode", GENERAL_MODES)
@pytest.mark.parametrize("name", MODELS)
def test_training_step_matches_cpu(name, mode):
    execution_modes.check_training_step(name, mode, DEVICE)


@pytest.mark.parametrize("mode", GENERAL_MODES)
@pytest.mark.parametrize("name", LANGUAGE_MODELS + ENCODER_DECODERS)
def test_cached_decoding_matches_cpu(name, mode):
    execution_modes.check_cached_decoding(name, mode, DEVICE)


@pytest.mark.parametrize("mode", GENERAL_MODES)
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_packed_sequences_match_cpu(name, mode):
    execution_modes.check_packed_sequences(name, mode, DEVICE)


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("name", LANGUAGE_MODELS + ENCODER_DECODERS)
def test_generation_matches_cpu(name, num_beams):
    model = build_model(name)
    inputs = {key: value[[0, 2]] for key, value in build_batch(name).items() if key != "labels"}
    inputs |= {"max_new_tokens": 6, "num_beams": num_beams, "pad_token_id": 0}
    expected = model.generate(**inputs)
    assert torch.equal(execution_modes.call_on_device(model.to(DEVICE).generate, DEVICE, **inputs).cpu(), expected)


def test_right_padded_attention_needs_no_mask():
    input_ids, mask = (tensor[:2].to(DEVICE) for tensor in (execution_modes.INPUT_IDS, execution_modes.ATTENTION_MASK))
    assert (
        create_batch_layout(build_model("GPT1Model").config, input_ids, mask, prefix_group_size=2).causal_mask is None
    )


def test_captioner_calibration_matches_cpu():
    centres = []
    for device in ("cpu", DEVICE):
        encoder = build_model(ENCODER_DECODERS[1]).to(device).encoder
        encoder.calibrate(encoder.extract_features(build_batch(ENCODER_DECODERS[1])["pixel_values"].to(device)))
        centres.append(encoder.centre.cpu())
    torch.testing.assert_close(*centres, atol=1e-4, rtol=1e-3)
