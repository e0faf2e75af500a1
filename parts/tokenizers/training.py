"""Training a tokenizer on a sample of text."""

import io
import json
import re
from collections import Counter

import sentencepiece

from parts.errors import UserError
from parts.tokenizers.base import MAX_VOCAB, SPACE_MARK, Tokenizer
from parts.tokenizers.characters import Characters
from parts.tokenizers.sentencepiece import SentencePiece

TRAINABLE = ("bpe", "char", "lengthmax")
FIXED_IDS = 259  # unknown, boundary, end and the 256 bytes
MIN_VOCAB = FIXED_IDS + 2


def train_bpe(sample: list[str], vocab_size: int) -> Tokenizer:
    # sentencepiece is given each word once, with its count: faster than the text, and no line is too long for it.
    words: Counter[str] = Counter()
    for text in sample:
        words.update(re.findall(f" {{0,64}}[^ \t\0{SPACE_MARK}]{{1,128}}", text))
    letters: Counter[str] = Counter()
    for word, count in words.items():
        for letter in word.lstrip(" "):
            letters[letter] += count
    # It insists on an id for every character that it sees. Those too rare, or too many, are left to the bytes.
    floor, room = sum(letters.values()) / 10**6, (vocab_size - FIXED_IDS) * 3 // 4
    kept = {letter for letter, count in letters.most_common(room) if count > floor}
    blank_out = dict.fromkeys(map(ord, set(letters) - kept), " ")

    def row(word: str, count: int) -> str:
        word = word.translate(blank_out).removeprefix(" ").rstrip(" ")  # it puts one space back in front
        return f"{word or ' '}\t{count}"

    rows = (row(word, count) for word, count in (words or {" ": 1}).items())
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
