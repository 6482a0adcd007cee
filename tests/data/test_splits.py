import random

import pytest

from hf_gpt1_lstm.data.splits import (
    ReiterableLines,
    Split,
    exclude_validation_lines,
    exclude_validation_rows,
    normalize_key,
    split_corpus,
    split_rows,
)
from hf_gpt1_lstm.errors import InputError

SENTENCES = [f"this is sentence number {index:03} of the corpus" for index in range(400)]


@pytest.mark.parametrize("seed", range(20))
def test_split_rows_keeps_duplicate_inputs_in_one_split(seed):
    rng = random.Random(seed)
    inputs = [0, 1, *(rng.randrange(30) for _ in range(rng.randrange(100)))]
    train, valid = split_rows("data", inputs, rng.choice([None, 0.01, 0.5, 0.99]), seed)
    assert train and valid
    assert sorted(train + valid) == list(range(len(inputs)))
    assert not {inputs[index] for index in train} & {inputs[index] for index in valid}


def test_validation_rows_are_dropped_from_training_unless_none_would_remain():
    assert exclude_validation_rows("data", "abca", "ad") == Split([1, 2], [0, 1], duplicate_count=2)
    assert exclude_validation_rows("data", "aa", "ad") == Split([0, 1], [0, 1], validates_on_training_data=True)


def test_split_rows_reproduces_story_cloze_split_sizes():
    assert [len(part) for part in split_rows("data", range(1871), 0.2, 0)] == [1497, 374]


def test_one_row_cannot_be_split():
    with pytest.raises(InputError, match="`valid`"):
        split_rows("data", ["same", "same"], None, 0)


@pytest.mark.parametrize("text", ["It’s “ok”", 'it\'s\u200b "ok"', 'it\'s "ok".', 'ＩT\'S  "OK"'])
def test_normalize_key_folds_typographic_variants(text):
    assert normalize_key(text) == normalize_key('it\'s "ok"') != normalize_key('it\'s "ok"?')


def split_lines(lines, fraction=None, seed=0, deduplicate=True):
    split = split_corpus("data", ReiterableLines(lines.__iter__), fraction, seed, deduplicate)
    return list(split.train), list(split.valid), split


def exclude_lines(train, valid):
    split = exclude_validation_lines("data", ReiterableLines(train.__iter__), ReiterableLines(valid.__iter__))
    assert list(split.valid) == valid
    return list(split.train), split


@pytest.mark.parametrize("seed", range(20))
def test_distinct_lines_are_partitioned(seed):
    rng = random.Random(seed)
    lines = ["first", *(f"line {n}" if rng.random() < 0.7 else "" for n in range(rng.choice([0, 5, 2000]))), "last"]
    fraction = rng.choice([None, 0.3])
    train, valid, _ = split_lines(lines, fraction, seed)
    assert any(train) and any(valid)
    assert sorted(train + valid) == sorted(lines)
    assert (train, valid) == split_lines(lines, fraction, seed, deduplicate=False)[:2]


@pytest.mark.parametrize("copy_count", [2, 3, 20])
@pytest.mark.parametrize("sentences", [SENTENCES, [f"w{index:03}" for index in range(400)]], ids=["long", "short"])
def test_holdout_of_a_repeated_corpus_shares_no_line_with_training(sentences, copy_count):
    lines = sentences * (copy_count - 1) + [sentence.upper() for sentence in sentences]
    train, valid, split = split_lines(lines)
    assert valid and not split.validates_on_training_data
    assert not set(map(str.lower, train)) & set(map(str.lower, valid))
    assert len(train) >= 0.85 * len(lines)
    assert len(train) + len(valid) + split.duplicate_count == len(lines)


def test_frequent_line_stays_in_training_only():
    boilerplate = "subscribe to our newsletter for more sentences"
    lines = [line for index in range(0, 400, 4) for line in [*SENTENCES[index : index + 4], boilerplate, "ANN:"]]
    train, valid, split = split_lines(lines, 0.2)
    assert train == split_lines(lines, 0.2, deduplicate=False)[0]
    assert split.duplicate_count and boilerplate not in valid
    assert "ANN:" in valid


@pytest.mark.parametrize("distinct_count", [1, 2, 5])
def test_corpus_of_few_distinct_lines_validates_on_training_data(distinct_count):
    train, valid, split = split_lines(SENTENCES[:distinct_count] * 60)
    assert split.validates_on_training_data and valid
    assert len(train) == 57 * distinct_count


@pytest.mark.parametrize("line_count", [1, 3])
@pytest.mark.parametrize(("alphabet", "separator"), [(["mill", "wheel", "turns"], " "), ("天地玄黄宇宙洪荒", "")])
def test_long_lines_are_split_without_new_line_ends(line_count, alphabet, separator):
    rng = random.Random(0)
    lines = [separator.join(rng.choices(alphabet, k=50_000)) for _ in range(line_count)]
    train, valid, _ = split_lines(lines)
    assert len(train) == line_count
    assert len("".join(valid)) / len("".join(lines)) == pytest.approx(0.05, abs=0.01)
    assert sorted("".join(train + valid)) == sorted("".join(lines))
    assert not separator or set(" ".join(train + valid).split()) == set(alphabet)


def test_one_short_line_cannot_be_split():
    with pytest.raises(InputError, match="`valid`"):
        split_lines(["one line"])


def test_validation_lines_are_dropped_from_training_except_formulaic_ones():
    train = ["ANN:", SENTENCES[0], "", "ANN:", f"{SENTENCES[1].upper()} \r\n{SENTENCES[2]}", "Adieu."]
    lines, split = exclude_lines(train, ["ANN:", SENTENCES[0], "", SENTENCES[1], "Adieu."])
    assert lines == ["ANN:", "", "ANN:", SENTENCES[2]]
    assert (split.duplicate_count, split.validates_on_training_data) == (3, False)


def test_training_text_is_kept_if_all_of_it_is_validation_text():
    lines, split = exclude_lines(SENTENCES[:5], SENTENCES)
    assert lines == SENTENCES[:5]
    assert split.validates_on_training_data
