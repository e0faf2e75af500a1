"""Tokenizers: text to ids and back. Each is one blob of bytes, kept in its dataset and in every checkpoint."""

import codecs
import hashlib
import json
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sentencepiece

from parts.errors import UserError

MAX_VOCAB = 65536  # shards hold uint16
FILE_NAMES = {
    "sentencepiece": "tokenizer.model",
    "char": "characters.json",
    "lengthmax": "lengthmax.json",
    "huggingface": "huggingface.json",
}
SPACE_MARK = "\u2581"  # how sentencepiece writes a space
# normalizer_spec { add_dummy_prefix: false } in protobuf, where a field that is appended overrides an earlier one.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class Tokenizer:
    kind: str
    pieces: list[bytes]  # the UTF-8 that each id stands for; empty for special ids
    boundary_id: int | None  # stands before each document
    end_id: int | None = None  # ends a document in models trained elsewhere
    dummy_prefix = False  # whether a document is encoded as if it began with a space

    def __init__(self, blob: bytes) -> None:
        self.blob = blob

    def encode(self, text: str, starts_document: bool = True) -> np.ndarray:
        """The ids of `text`, without a boundary."""
        raise NotImplementedError

    def decode(self, ids: Iterable[int]) -> str:
        decoder = Decoder(self)
        return "".join(map(decoder.push, ids)) + decoder.flush()

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same, whatever else their files hold."""
        return hashlib.sha256(repr((self.pieces, self.dummy_prefix)).encode()).hexdigest()[:32]

    def state(self) -> dict[str, Any]:
        return {"kind": self.kind, "blob": self.blob}


class Decoder:
    """Decodes id by id, holding back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, starts_document: bool = True) -> None:
        self.tokenizer, self.starts_document = tokenizer, starts_document
        self.pending = b""

    def push(self, token: int) -> str:
        piece = self.tokenizer.pieces[token]
        if self.starts_document and self.tokenizer.dummy_prefix:
            piece = piece.removeprefix(b" ")
        self.starts_document = token == self.tokenizer.boundary_id
        text, used = codecs.utf_8_decode(self.pending + piece, "replace", False)
        self.pending = (self.pending + piece)[used:]
        return text

    def flush(self) -> str:
        text, self.pending = self.pending.decode(errors="replace"), b""
        return text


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


class Characters(Tokenizer):
    """The blob is a JSON list with a character for each id, and "" for the boundary if there is one."""

    kind = "char"

    def __init__(self, blob: bytes) -> None:
        super().__init__(blob)
        characters = json.loads(blob)
        self.pieces = [character.encode() for character in characters]
        self.boundary_id = characters.index("") if "" in characters else None
        ids = {ord(character): index for index, character in enumerate(characters) if character}
        self._table = np.full(max(ids) + 2, -1, np.int32)  # the last entry answers for all higher code points
        self._table[list(ids)] = list(ids.values())

    def encode(self, text: str, starts_document: bool = True) -> np.ndarray:
        ids = self._table.take(np.frombuffer(text.encode("utf-32-le"), "<u4"), mode="clip")
        if (ids < 0).any():
            unknown = text[ids.argmin()]
            raise UserError(
                f"this character tokenizer has no id for {unknown!r} (U+{ord(unknown):04X}). "
                "Leave the character out, or prepare the data with --tokenizer=bpe, which takes any text."
            )
        return ids.astype(np.uint16)


def load_tokenizer(kind: str, blob: bytes) -> Tokenizer:
    """The inverse of `Tokenizer.state`."""
    try:
        if kind == "lengthmax":
            from parts.lengthmax import LengthMax

            return LengthMax(blob)
        if kind == "huggingface":
            from parts.hf_tokenizer import HuggingFaceTokenizer

            return HuggingFaceTokenizer(blob)
        return {"sentencepiece": SentencePiece, "char": Characters}[kind](blob)
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"the {kind} tokenizer cannot be read: its file is damaged or of another kind.") from None
