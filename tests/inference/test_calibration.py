import pytest
import torch

from hf_gpt1_lstm.inference.calibration import compute_priors, fit_calibration, fit_platt_scaling, fit_temperature


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def sample_posteriors(priors, row_count, separation):
    """Labels, and the exact log-posteriors of Gaussian classes."""
    labels = torch.multinomial(priors, row_count, replacement=True)
    features = separation * torch.eye(len(priors))[labels] + torch.randn(row_count, len(priors))
    return separation * features + priors.log(), labels


@pytest.mark.parametrize("temperature", [0.2, 1, 5])
def test_fit_recovers_temperature_and_ignores_masked_options(temperature):
    logits, labels = sample_posteriors(torch.full((4,), 0.25), 5000, 2)
    masked = torch.full((5000, 1), torch.finfo(torch.float32).min)
    assert fit_temperature(torch.cat([logits * temperature, masked], 1), labels) == pytest.approx(temperature, rel=0.1)


def test_platt_scaling_recovers_temperature_and_shift():
    logits = 2 * torch.randn(3000, 5) - 1
    assert fit_platt_scaling(3 * (logits - 0.5), logits.sigmoid().bernoulli()) == pytest.approx((3, 0.5), rel=0.1)


def test_mislabeled_rows_do_not_make_the_others_underconfident():
    logits, labels = sample_posteriors(torch.full((50,), 0.02), 4000, 4)
    labels[:200] = torch.randint(50, (200,))
    confidences, predictions = (logits / fit_temperature(logits, labels)).softmax(dim=1).max(dim=1)
    assert confidences.mean() == pytest.approx((predictions == labels).float().mean().item(), abs=0.04)


def test_separable_rows_do_not_give_certainty():
    labels = torch.tensor([0, 1] * 4)
    calibration = fit_calibration(logits := torch.eye(2)[labels], labels, None, is_held_out=True)
    assert calibration.apply(logits).softmax(dim=1).max() == pytest.approx(9 / 10, abs=1e-3)  # Laplace's rule


def test_rare_classes_are_predicted_on_new_rows_at_a_small_cost():
    priors = torch.tensor([0.95, 0.04, 0.01])
    calibration = fit_calibration(*sample_posteriors(priors, 1000, 0.7), priors, is_held_out=True)
    logits, labels = sample_posteriors(priors, 20_000, 0.7)
    before, after = logits.argmax(dim=1), calibration.apply(logits).argmax(dim=1)
    assert compute_priors(before, 3)[1:].max() < 0.001 and (compute_priors(after, 3) > priors / 5).all()
    accuracy = (after == labels).float().mean().item()
    assert accuracy > (before == labels).float().mean() - 0.03
    assert calibration.apply(logits).softmax(dim=1).amax(dim=1).mean() == pytest.approx(accuracy, abs=0.03)


@pytest.mark.parametrize(("priors", "separation"), [([0.95, 0.04, 0.01], 3.5), ([0.6, 0.4], 0.1)])
def test_bias_is_zero_where_rare_classes_are_predicted_or_absent(priors, separation):
    priors = torch.tensor(priors)
    assert not fit_calibration(*sample_posteriors(priors, 1000, separation), priors, is_held_out=True).bias.any()


def test_rare_class_without_held_out_rows_gets_half_of_the_prior_adjustment():
    priors, labels = torch.tensor([0.64, 0.32, 0.04]), torch.tensor([0, 1, 2])
    for row_count, is_held_out in (3, False), (2, True):
        calibration = fit_calibration(9 * torch.eye(3)[:row_count], labels[:row_count], priors, is_held_out)
        assert calibration.bias[:2].tolist() == [0, 0] and calibration.bias[2] > 0
        assert is_held_out or calibration.bias[2].exp().item() == pytest.approx(4)


def test_training_rows_adjust_only_rare_labels():
    labels = (torch.rand(400, 2) < torch.tensor([0.5, 0.05])).long()
    logits = labels + 0.1 * torch.randn(400, 2) - torch.tensor([0.5, 2.5])
    calibration = fit_calibration(logits, labels, compute_priors(labels, 2), is_held_out=False)
    assert (calibration.temperature, calibration.bias[0]) == (1, 0)
    assert (calibration.apply(logits)[:, 1] > 0).sum() == (labels[:, 1].sum() + 1) // 2
