"""A sentencepiece model as a tokenizer that loses no text."""

import re
from functools import lru_cache

import numpy as np
import sentencepiece

from parts.tokenizers.base import SPACE_MARK, Tokenizer

# normalizer_spec { add_dummy_prefix: false } in protobuf, where a field that is appended overrides an earlier one.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class SentencePiece(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, blob: bytes) -> None:
        super().__init__(blob)
        self.model = sentencepiece.SentencePieceProcessor(model_proto=blob)
        self._unprefixed = sentencepiece.SentencePieceProcessor(model_proto=blob + _NO_DUMMY_PREFIX)
        self.pieces = [self._piece(index) for index in range(len(self.model))]
        self.boundary_id = next((i for i in (self.model.bos_id(), self.model.eos_id()) if i >= 0), None)
        self.end_id = self.model.eos_id() if self.model.eos_id() >= 0 else None
        self.dummy_prefix = self.model.normalize("a") != "a"
        self._literal_mark = np.array([self.model.piece_to_id(f"<0x{b:02X}>") for b in SPACE_MARK.encode()], np.int32)
        # Where no piece runs from a word into the spaces after it, words encode on their own, and
        # remembering the common ones is several times faster than merging them afresh.
        keeps_spaces = self._unprefixed.normalize("  a\n ") == "  a\n ".replace(" ", SPACE_MARK)
        self._by_word = keeps_spaces and not any(b" " in piece.lstrip(b" ") for piece in self.pieces)
        self._word = lru_cache(2**18)(lambda word: np.array(self._unprefixed.encode(word), np.int32).tobytes())

    def _piece(self, index: int) -> bytes:
        if self.model.is_control(index) or self.model.is_unknown(index):
            return b""
        piece = self.model.id_to_piece(index)
        return bytes.fromhex(piece[3:5]) if self.model.is_byte(index) else piece.replace(SPACE_MARK, " ").encode()

    def encode(self, text: str, starts_document: bool = True) -> np.ndarray:
        if SPACE_MARK in text:  # it would come back as a space, so spell it in bytes
            first, *others = text.split(SPACE_MARK)
            head = self.encode(" " + first if starts_document and self.dummy_prefix else first, False)
            return np.concatenate(
                [head, *(x for part in others for x in (self._literal_mark, self.encode(part, False)))]
            )
        if self._by_word and 32 * text.count(" ") > len(text):  # long words would only fill the cache
            words = re.findall(" *[^ ]+| +", " " + text if starts_document and self.dummy_prefix else text)
            return np.frombuffer(b"".join(map(self._word, words)), np.int32)
        return np.array((self.model if starts_document else self._unprefixed).encode(text), np.int32)
