"""Trains a tokenizer on a sample of text, and chooses its vocabulary size."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Callable

import numpy as np
import sentencepiece

from parts.errors import UserError
from parts.tokenizer import MAX_VOCAB, SPACE_MARK, Characters, SentencePiece, Tokenizer

TRAINABLE = ("bpe", "char", "lengthmax")
FIXED_IDS = 259  # Every BPE vocabulary has the unknown, boundary and end tokens, and the 256 bytes.
MIN_VOCAB = FIXED_IDS + 2
_VOCAB_SIZES = (8192, 4096, 2048, 1024, 512, 384, 320)  # A small model gained almost nothing from 16,384.
_SHARE_OF_CHARACTERS = 0.75  # Single characters get at most this share of the ids, so that some remain for merges.
_COUNTED_CHARS = 2_000_000  # Token frequencies are estimated from about this much text.


def sized_to_text(train: Callable[[list[str], int], Tokenizer], sample: list[str], text_chars: float) -> Tokenizer:
    """Train the largest vocabulary in which half of the tokens occur often enough in the whole text to be learnt.

    From 2 MB on, a token must occur 15 times. A smaller text is trained on for more epochs, so its rare tokens get
    memorised, and 200 KB needs 30 times. These figures are measured. There is always room for the text's characters.
    """
    stride = 1 + sum(map(len, sample)) // _COUNTED_CHARS
    counted = sample[::stride]
    scale = text_chars / max(1, sum(map(len, counted)))  # It turns a count in `counted` into one in the whole text.
    often_enough = 15 * max(1, 2e6 / text_chars) ** 0.3

    # The sizes are tried from the largest down, until the median token is common enough.
    smallest = _size_for_characters("".join(counted))
    larger_sizes = [size for size in _VOCAB_SIZES if size > smallest]
    for size in [*larger_sizes, smallest]:
        tokenizer = train(sample, size)
        counts = np.zeros(tokenizer.vocab_size, np.int64)
        for text in counted:
            counts += np.bincount(tokenizer.encode(text), minlength=tokenizer.vocab_size)
        if np.median(counts[FIXED_IDS:]) * scale >= often_enough:
            break
    return tokenizer


def _size_for_characters(text: str) -> int:
    """The smallest vocabulary in which at most one character in a thousand has to be spelt in several bytes."""
    characters = Counter(text).most_common()
    spelt_in_bytes = 0
    # Give up the rarest characters, one by one. An ASCII character is a single byte, and loses nothing.
    while characters:
        character, count = characters[-1]
        if not character.isascii():
            spelt_in_bytes += count
        if spelt_in_bytes > len(text) / 1000:
            break
        characters.pop()
    size = FIXED_IDS + len(characters) / _SHARE_OF_CHARACTERS
    return min(MAX_VOCAB, 32 * math.ceil(size / 32))


def train_bpe(sample: list[str], vocab_size: int) -> Tokenizer:
    # sentencepiece gets each word once, with its count. That is faster than the raw text, and no line is too long.
    words: Counter[str] = Counter()
    for text in sample:
        words.update(re.findall(f" {{0,64}}[^ \t\0{SPACE_MARK}]{{1,128}}", text))
    letters: Counter[str] = Counter()
    for word, count in words.items():
        for letter in word.lstrip(" "):
            letters[letter] += count

    # sentencepiece gives an id to every character that it sees. So the characters that are too rare, or for which
    # there is no room, are replaced by spaces here. The tokenizer spells them in bytes.
    min_count = sum(letters.values()) / 10**6
    max_letters = int((vocab_size - FIXED_IDS) * _SHARE_OF_CHARACTERS)
    kept = {letter for letter, count in letters.most_common(max_letters) if count > min_count}
    rare_to_space = dict.fromkeys(map(ord, set(letters) - kept), " ")

    def tsv_row(word: str, count: int) -> str:
        # sentencepiece adds one space in front of each word, so one is removed here.
        word = word.translate(rare_to_space).removeprefix(" ").rstrip(" ")
        return f"{word or ' '}\t{count}"

    if not words:  # sentencepiece needs at least one row.
        words[" "] = 1
    rows = (tsv_row(word, count) for word, count in words.items())
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=rows,
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        num_threads=1,
        minloglevel=2,
    )
    return SentencePiece(model.getvalue())


def character_tokenizer(alphabet: set[str], with_boundary: bool) -> Tokenizer:
    if len(alphabet) + with_boundary > MAX_VOCAB:
        raise UserError(
            f"the text has {len(alphabet):,} different characters, too many for uint16. Use --tokenizer=bpe."
        )
    boundary = [""] if with_boundary else []
    return Characters(json.dumps(boundary + sorted(alphabet)).encode())
