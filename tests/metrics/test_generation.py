import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

from hf_gpt1_lstm.metrics import compute_metric
from hf_gpt1_lstm.metrics.generation import CaptionQuality, tokenize_caption

TEXTS = st.lists(st.sampled_from(["a", "dog", "runs"]), min_size=1, max_size=14).map(" ".join)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.tuples(TEXTS | st.just(""), st.lists(TEXTS, min_size=1, max_size=5)), min_size=1, max_size=8))
def test_caption_metrics_match_pycocoevalcap(rows):
    predictions, references = map(list, zip(*rows, strict=True))
    coco_arguments = dict(enumerate(references)), {index: [text] for index, text in enumerate(predictions)}
    scores = compute_metric(CaptionQuality, predictions, references)
    assert scores["cider"] == pytest.approx(Cider().compute_score(*coco_arguments)[0], abs=1e-9)
    # Its smoothing constants give a nonzero score where no n-gram matches.
    expected = 100 * Bleu(4).compute_score(*coco_arguments, verbose=0)[0][3]
    assert scores["bleu"] == pytest.approx(expected, abs=1e-4 if scores["bleu"] else 4)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A dog, wet; runs.", "a dog wet runs"),
        ("A dog , wet ; runs .", "a dog wet runs"),
        ('The man’s T-shirt isn\'t "red"!', "the man 's t-shirt is n't red"),
        ("The man 's black/white 3.5 o'clock - bus & van ...", "the man 's black/white 3.5 o'clock bus & van"),
        ("一只狗，在跑。", "一 只 狗 在 跑"),
    ],
)
def test_tokenize_caption_removes_case_and_punctuation(caption, expected):
    assert tokenize_caption(caption) == expected
