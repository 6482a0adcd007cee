import pytest

from hf_gpt1_lstm.training.optimization import Schedule
from hf_gpt1_lstm.training_config import TrainingConfig


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {0: 0.5, 1: 0.999, 500: 0.5, 999: 0.001}),
        ({"schedule": "cosine", "warmup_steps": 100}, {0: 0.01, 250: 0.853553, 500: 0.5}),
        ({"decay_start": 0.5, "warmup_share": 0}, {0: 1, 500: 1, 750: 0.5}),
        ({"schedule": "exponential", "final_rate_ratio": 0.01}, {500: 0.1}),
        ({"schedule": "constant"}, {999: 1}),
    ],
)
def test_learning_rates_match_closed_form_values(settings, expected):
    schedule = Schedule(TrainingConfig(epochs=2, learning_rate=1, **settings), steps_per_epoch=500)
    assert {step: schedule.compute_learning_rate(step, 0) for step in expected} == pytest.approx(expected)


def test_progress_follows_first_limit_reached():
    schedule = Schedule(TrainingConfig(epochs=2, max_steps=30, max_minutes=1), steps_per_epoch=10)
    assert [schedule.compute_progress(*point) for point in [(10, 6), (10, 45), (20, 0), (1, 99)]] == [0.5, 0.75, 1, 1]
