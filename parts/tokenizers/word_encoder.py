"""Encoding with a sentencepiece model: without losing text, and word by word where that gives the same ids."""

from array import array

import numpy as np
import sentencepiece

from parts.tokenizers.base import SPACE_MARK

# normalizer_spec { add_dummy_prefix: false } in protobuf, where a field that is appended overrides an earlier one.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class _Words(dict[str, bytes]):
    """Each word's ids, as int32, worked out when it is first asked for."""

    def __init__(self, model: sentencepiece.SentencePieceProcessor) -> None:
        self.model = model

    def __missing__(self, word: str) -> bytes:
        if len(self) >= 2**18:
            self.clear()
        ids = self[word] = array("i", self.model.encode(word)).tobytes()
        return ids


class WordEncoder:
    def __init__(self, blob: bytes, pieces: list[bytes], dummy_prefix: bool) -> None:
        self.model, self.dummy_prefix = sentencepiece.SentencePieceProcessor(model_proto=blob), dummy_prefix
        self._unprefixed = sentencepiece.SentencePieceProcessor(model_proto=blob + _NO_DUMMY_PREFIX)
        self._literal_mark = np.array([self.model.piece_to_id(f"<0x{b:02X}>") for b in SPACE_MARK.encode()], np.int32)
        # Where no piece runs from a word into the spaces after it, words encode on their own, and
        # remembering the common ones is several times faster than merging them afresh.
        keeps_spaces = self._unprefixed.normalize("  a\n ") == "  a\n ".replace(" ", SPACE_MARK)
        self._by_word = keeps_spaces and not any(b" " in piece.lstrip(b" ") for piece in pieces)
        self._words = _Words(self._unprefixed)

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray:
        prefix = " " if starts_document and self.dummy_prefix else ""
        if SPACE_MARK in text:  # it would come back as a space, so spell it in bytes
            runs = []
            for part in (prefix + text).split(SPACE_MARK):
                runs += [self.encode_text(part, False), self._literal_mark]
            return np.concatenate(runs[:-1])
        if self._by_word and 32 * text.count(" ") > len(text):  # long words would only fill the cache
            # Cut before each run of spaces. The text holds no SPACE_MARK, so that can mark the cuts.
            words = (prefix + text).replace(" ", SPACE_MARK + " ").replace(" " + SPACE_MARK, " ").split(SPACE_MARK)
            return np.frombuffer(b"".join(map(self._words.__getitem__, words)), np.int32)
        return np.array((self.model if starts_document else self._unprefixed).encode(text), np.int32)
