"""The penalty that keeps the default decoding of `generate` from repeating itself."""

import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_gpt1_lstm.tokenization.words import get_separator

PENALTY_PER_WORD = 2.0  # in nats
MAX_CONTEXT_WORDS = 16
MAX_WORD_TOKENS = 16  # a longer word counts as several, so that a loop without spaces also ends


class RepeatedPhrasePenalty:
    """A logits processor for one greedy sequence.

    If the last n words occurred before in the continuation, the token that then began the next word loses
    `n * penalty_per_word`. So a name can recur, but a loop ends. Words are those of `score`, and line breaks.
    transformers' `no_repeat_ngram_size` counts tokens, so it makes a character model misspell.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, prompt_length: int, penalty_per_word: float = PENALTY_PER_WORD
    ) -> None:
        self.tokenizer, self.prompt_length, self.penalty_per_word = tokenizer, prompt_length, penalty_per_word
        self.token_ids: list[int] = []  # of the continuation
        self.word_starts: list[int] = []  # indices into `token_ids`
        self.next_ids: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens of the preceding words

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        token_ids = input_ids[0, self.prompt_length :].tolist()
        while self.token_ids != token_ids[: len(self.token_ids)]:  # assisted generation rolls back draft tokens
            self._remove_last_token()
        for token_id in token_ids[len(self.token_ids) :]:
            if self._starts_word(token_id):
                for context in self._iter_contexts():
                    self.next_ids[context].append(token_id)
                self.word_starts.append(len(self.token_ids))
            self.token_ids.append(token_id)
        match_lengths: dict[int, int] = {}
        for word_count, context in enumerate(takewhile(self.next_ids.get, self._iter_contexts()), 1):
            match_lengths |= dict.fromkeys(self.next_ids[context], word_count)
        if match_lengths:
            scores = scores.clone()
            scores[0, list(match_lengths)] -= self.penalty_per_word * scores.new_tensor(list(match_lengths.values()))
        return scores

    def _remove_last_token(self) -> None:
        self.token_ids.pop()
        if self.word_starts[-1] == len(self.token_ids):
            self.word_starts.pop()
            for context in self._iter_contexts():
                self.next_ids[context].pop()

    def _iter_contexts(self) -> Iterator[tuple[int, ...]]:
        """The tokens of the last word, of the last two words, and so on."""
        return (tuple(self.token_ids[start:]) for start in reversed(self.word_starts[-MAX_CONTEXT_WORDS:]))

    def _starts_word(self, token_id: int) -> bool:
        if not self.word_starts or len(word_ids := self.token_ids[self.word_starts[-1] :]) >= MAX_WORD_TOKENS:
            return True
        word, text = self.tokenizer.batch_decode([word_ids, [*word_ids, token_id]])
        suffix = text[len(os.path.commonprefix([word, text])) :]
        is_within_character = word.endswith("\N{REPLACEMENT CHARACTER}")  # its other bytes are still to come
        return bool(suffix.strip(" ")) and not is_within_character and not get_separator(word, suffix)
