from collections import Counter

from hf_gpt1_lstm.tokenization import corpus_statistics


def test_sample_blocks_is_bounded_and_evenly_spread(monkeypatch):
    monkeypatch.setattr(corpus_statistics, "MAX_SAMPLE_BYTES", 200_000)
    text = "".join(corpus_statistics.sample_blocks(f"{index:09}" for index in range(200_000)))
    quarters = Counter(int(line) // 50_000 for line in text.split())
    assert 100_000 <= len(text) <= 200_000
    assert len(quarters) == 4
    assert max(quarters.values()) < 1.5 * min(quarters.values())


def test_count_units_discards_only_rare_words(monkeypatch):
    monkeypatch.setattr(corpus_statistics, "MAX_DISTINCT_UNITS", 1000)
    counts = corpus_statistics.count_units((f"the {index}" for index in range(20_000)), str.split)
    assert len(counts) <= 1000
    assert counts["the"] == 20_000
