import pytest
import torch

from hf_gpt1_lstm.training.ema import ExponentialMovingAverage


def test_ema_starts_at_start_progress_decays_and_restores_parameters():
    weight = torch.zeros(())
    average = ExponentialMovingAverage([weight], start_progress=0.5)
    for progress, value in [(0.4, 99.0), (0.5, 10.0), (0.52, 20.0), (0.57, 2.0)]:
        weight.fill_(value)
        average.update(progress)
    with average.use_averages():
        assert weight.item() == pytest.approx((10 * 0.8 + 20 * 0.2) * 0.5 + 2 * 0.5)
    assert weight.item() == 2
