import pytest
from helpers import stories
from test_tokenizers import SAMPLE, TEXTS, assert_round_trips

from extras.lengthmax import train_lengthmax
from parts.vocabulary import train_bpe


@pytest.fixture(scope="module")
def tokenizer():
    return train_lengthmax(SAMPLE, 400)


def test_any_text_round_trips(tokenizer):
    assert_round_trips(tokenizer)


def test_it_takes_the_longest_match_and_beats_bpe_on_phrases(tokenizer):
    for text in TEXTS[:60] + stories(10, seed=9):
        rest = text.encode()
        for token in tokenizer.encode(text):
            assert tokenizer.pieces[token] == max(filter(rest.startswith, tokenizer.pieces), key=len)
            rest = rest[len(tokenizer.pieces[token]) :]
    text = "".join(stories(50, seed=9))
    assert tokenizer.vocab_size == 400 and len(tokenizer.encode(text)) < 0.8 * len(train_bpe(SAMPLE, 400).encode(text))
