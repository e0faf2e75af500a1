"""A sentencepiece model as a tokenizer that loses no text."""

import json
from collections.abc import Callable

import numpy as np
import sentencepiece

from parts.tokenizers.base import SPACE_MARK, Tokenizer

IMPORTED_MARK = b"\xffwrenlm\xff"  # JSON follows, in a last field that sentencepiece passes over


class SentencePiece(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, blob: bytes) -> None:
        _, marked, imported = blob.rpartition(IMPORTED_MARK)
        super().__init__(blob, json.loads(imported) if marked else None)
        self.model = sentencepiece.SentencePieceProcessor(model_proto=blob)
        self.pieces = [self._piece(index) for index in range(len(self.model))]
        self.boundary_id = next((i for i in (self.model.bos_id(), self.model.eos_id()) if i >= 0), None)
        self.special_ids = {self.model.id_to_piece(i): i for i, piece in enumerate(self.pieces) if not piece}
        if not self.end_ids and self.model.eos_id() >= 0:
            self.end_ids = [self.model.eos_id()]
        self.dummy_prefix = self.model.normalize("a") != "a"
        self._encode: Callable[[str, bool], np.ndarray] | None = None

    def _piece(self, index: int) -> bytes:
        if self.model.is_control(index) or self.model.is_unknown(index):
            return b""
        piece = self.model.id_to_piece(index)
        return bytes.fromhex(piece[3:5]) if self.model.is_byte(index) else piece.replace(SPACE_MARK, " ").encode()

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray:
        if self._encode is None:
            from parts.tokenizers.word_encoder import WordEncoder

            self._encode = WordEncoder(self.blob, self.pieces, self.dummy_prefix).encode_text
        return self._encode(text, starts_document)
