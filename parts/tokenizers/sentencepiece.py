"""A sentencepiece model as a tokenizer that loses no text, and encodes word by word where that gives the same ids."""

import json
from array import array

import numpy as np
from sentencepiece import SentencePieceProcessor

from parts.tokenizers.base import SPACE_MARK, Imported, Tokenizer

_IMPORTED_MARK = b"\xffwrenlm\xff"  # JSON follows, in a last field that sentencepiece passes over
# normalizer_spec { add_dummy_prefix: false } in protobuf, where a field that is appended overrides an earlier one.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class SentencePiece(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, blob: bytes) -> None:
        _, marked, imported = blob.rpartition(_IMPORTED_MARK)
        super().__init__(blob, json.loads(imported) if marked else None)
        self.model = SentencePieceProcessor(model_proto=blob)
        self.pieces = [self._piece(index) for index in range(len(self.model))]
        self.boundary_id = next((i for i in (self.model.bos_id(), self.model.eos_id()) if i >= 0), None)
        self.special_ids = {self.model.id_to_piece(i): i for i, piece in enumerate(self.pieces) if not piece}
        if not self.end_ids and self.model.eos_id() >= 0:
            self.end_ids = [self.model.eos_id()]
        self.dummy_prefix = self.model.normalize("a") != "a"

        self._unprefixed = SentencePieceProcessor(model_proto=blob + _NO_DUMMY_PREFIX)
        self._literal_mark = np.array([self.model.piece_to_id(f"<0x{b:02X}>") for b in SPACE_MARK.encode()], np.int32)
        # Where no piece runs from a word into the spaces after it, words encode on their own, and
        # remembering the common ones is several times faster than merging them afresh.
        keeps_spaces = self._unprefixed.normalize("  a\n ") == "  a\n ".replace(" ", SPACE_MARK)
        self._by_word = keeps_spaces and not any(b" " in piece.lstrip(b" ") for piece in self.pieces)
        self._words = _Words(self._unprefixed)

    def _piece(self, index: int) -> bytes:
        if self.model.is_control(index) or self.model.is_unknown(index):
            return b""
        piece = self.model.id_to_piece(index)
        return bytes.fromhex(piece[3:5]) if self.model.is_byte(index) else piece.replace(SPACE_MARK, " ").encode()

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

    def blob_with(self, imported: Imported) -> bytes:
        """In field 200, the first that sentencepiece leaves to others. A length has seven bits a byte, lowest first."""
        content = _IMPORTED_MARK + json.dumps(imported).encode()
        length = [len(content) >> shift & 0x7F | 0x80 for shift in (0, 7, 14)] + [len(content) >> 21]
        return self.blob + b"\xc2\x0c" + bytes(length) + content


class _Words(dict[str, bytes]):
    """Each word's ids, as int32, worked out when it is first asked for."""

    def __init__(self, model: SentencePieceProcessor) -> None:
        self.model = model

    def __missing__(self, word: str) -> bytes:
        if len(self) >= 2**18:
            self.clear()
        ids = self[word] = array("i", self.model.encode(word)).tobytes()
        return ids
