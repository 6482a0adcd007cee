"""Whether the released GPT-1 can read a text.

Unknown tokens do not tell: its vocabulary spells any Latin or Cyrillic word from fragments. But it has whole words for
over 75% of the letters of English, tweets and scientific papers included, and for at most 41% of those of French.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from hf_gpt1_lstm.loading.model_source import RELEASED_GPT1
from hf_gpt1_lstm.loading.pretrained import load_tokenizer
from hf_gpt1_lstm.tokenization.encoding import encode_batch

MIN_COVERAGE = 0.5
MAX_UNKNOWN_FRACTION = 0.4  # of the tokens, as with emoji; below the half at which training from GPT-1 is rejected
SAMPLE_TEXT_COUNT, SAMPLE_TEXT_LENGTH = 2000, 2000
WORD = re.compile(r"[^\W\d_]+")
NON_PROSE = re.compile(r"(?<!\S)[@#]\w+|(https?://|www\.)[!-~]+", re.ASCII)  # mentions, hashtags and links


def is_covered_by_gpt1(texts: Sequence[str]) -> bool:
    """Whether at least `MIN_COVERAGE` of the letters are in words that are one token. No weights are downloaded."""
    sample = [text[:SAMPLE_TEXT_LENGTH] for text in texts[:: 1 + len(texts) // SAMPLE_TEXT_COUNT]]
    counts = Counter(word for text in sample for word in WORD.findall(NON_PROSE.sub(" ", text).lower()))
    letter_counts = {word: len(word) * count for word, count in counts.items()}
    min_count, words = MIN_COVERAGE * sum(letter_counts.values()), list(filter(str.isascii, counts))
    if sum(map(letter_counts.__getitem__, words)) < min_count:  # another script needs no tokenizer
        return False
    tokenizer = load_tokenizer(RELEASED_GPT1)
    token_counts = Counter(chain.from_iterable(encode_batch(tokenizer, sample)))
    if token_counts[tokenizer.unk_token_id] > MAX_UNKNOWN_FRACTION * token_counts.total():
        return False
    encodings = encode_batch(tokenizer, words)
    return sum(letter_counts[word] for word, ids in zip(words, encodings, strict=True) if len(ids) == 1) >= min_count
