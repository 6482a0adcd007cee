import random

import pytest

from hf_gpt1_lstm.data.sentences import join_sentences, split_long_sentence, split_sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. J. Smith paid 3.50 at x.org. ", "Did he? ", '"Stop!" she said. ', "He is 12. ", "Tom left. 🎉"],
        ["Am 3. Mai kam z. B. Dr. Roth mit Hut. ", "„Er ging.“ ", "Ende"],
        ["a man runs . ", "a dog sits ."],
        ["他说：“走吧。”", "我们走了！", "好"],
        ["A title\n\n", "A line"],
        ["He is 12. ", "She is 9."],
        ["See Fig. 3 in a\nwrapped line."],
        ["***"],
        [""],
    ],
)
def test_split_sentences(sentences):
    assert split_sentences("".join(sentences)) == sentences


def test_long_sentence_is_split_at_clauses_without_loss():
    assert list(split_long_sentence("a b c, d e f g h", 5)) == ["a b c, ", "d e f g h"]
    rng = random.Random(0)
    for _ in range(100):
        text, max_words = "".join(rng.choices(["a ", "b, ", "猫"], k=rng.randrange(40))), rng.randint(1, 9)
        parts = list(split_long_sentence(text, max_words))
        assert "".join(parts) == text and all(sum(map(str.isalpha, part)) <= max_words for part in parts)


def test_join_sentences_follows_the_target_script_and_keeps_line_breaks():
    assert join_sentences(["A. ", "B.\n\n", "C. ", "D."], ["甲。", "乙。", "c.", "d."]) == "甲。乙。\n\nc. d."
