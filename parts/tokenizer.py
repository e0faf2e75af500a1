"""Tokenizers turn text into ids and back. The kinds here are sentencepiece and characters; extras/ has others."""

import codecs
import hashlib
import json
import re
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypedDict

import numpy as np
from sentencepiece import SentencePieceProcessor

from parts.errors import UserError

MAX_VOCAB = 65536  # the limit for a tokenizer trained here, so that its ids fit in uint16
SPACE_MARK = "\u2581"  # how sentencepiece writes a space
# A special token's name stays text if this precedes it. It is half a surrogate pair, so no valid text contains it.
_ESCAPE = "\ud800"
_IMPORTED_MARK = b"\xffwrenlm\xff"  # JSON follows this mark, in a last protobuf field that sentencepiece ignores.
# This is normalizer_spec { add_dummy_prefix: false } in protobuf, where an appended field overrides an earlier one.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
FILE_NAMES = {
    "sentencepiece": "tokenizer.model",
    "char": "characters.json",
    "lengthmax": "lengthmax.json",
    "huggingface": "huggingface.json",
    "numbers": "numbers.json",
}


class Imported(TypedDict, total=False):
    """What a Hugging Face model's other files say about its tokenizer. It is kept inside the blob."""

    end_ids: list[int]
    pad_id: int | None
    start_id: int
    chat_template: str | None
    prefix_rule: str  # which text after a special token gets the dummy prefix; see Tokenizer.encode_segment


class Usage(TypedDict):
    """How a model is prompted. This depends on its training, so it is stored in a checkpoint and not in a dataset."""

    chat_template: str | None  # None for a model that only continues text
    tuned_to_chat: bool  # whether wrenlm fine-tuned it on that template
    begins_with_boundary: bool


class TokenizerState(TypedDict):
    kind: str
    blob: bytes
    usage: Usage


class Tokenizer:
    kind: str
    boundary_id: int | None  # the token that precedes each document
    pieces: list[bytes]  # the UTF-8 that each id stands for; empty for special ids
    special_ids: dict[str, int]  # maps a name such as "</s>" to its id
    dummy_prefix = False  # whether a document is encoded as if it began with a space
    space_stripping_patterns: list[str] = []  # a regex for each special token that absorbs the spaces beside it
    # load_tokenizer sets these from the model's Usage.
    chat_template: str | None = None
    tuned_to_chat = False

    def __init__(self, blob: bytes, imported: Imported | None = None) -> None:
        self.blob = blob
        self.imported: Imported = imported or {}
        self.end_ids = self.imported.get("end_ids", [])  # These end a text or a reply. The first is the usual one.
        self.pad_id = self.imported.get("pad_id")
        self.prefix_rule = self.imported.get("prefix_rule", "each")

    def state(self) -> TokenizerState:
        """Return the tokenizer in the form that a checkpoint stores."""
        usage = Usage(
            chat_template=self.chat_template,
            tuned_to_chat=self.tuned_to_chat,
            begins_with_boundary=self.begins_with_boundary,
        )
        return {"kind": self.kind, "blob": self.blob, "usage": usage}

    def encode(self, text: str, starts_document: bool = True, special_tokens: bool = False) -> np.ndarray:
        """Encode `text` without a boundary token. "</s>" is plain text unless `special_tokens` is set."""
        if not special_tokens:
            return self.encode_text(text, starts_document)
        ids = []
        parts = self.split_at_special_tokens(self.strip_spaces_beside_special_tokens(text))
        for index, part in enumerate(parts):
            is_special = index % 2 == 1
            if is_special:
                ids.append(self.special_ids[part])
            else:
                ids += self.encode_segment(part, starts_document, after_special=index > 0)
        return np.array(ids, np.int32)

    def encode_documents(self, texts: list[str]) -> list[np.ndarray]:
        """Encode many texts. A subclass may use several cores for this."""
        return [self.encode(text) for text in texts]

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray:
        raise NotImplementedError

    def encode_segment(self, text: str, starts_document: bool, after_special: bool) -> list[int]:
        """Encode the text between two special tokens. `prefix_rule` says whether it gets the dummy prefix.

        "each" gives it to every such text, as llama.cpp and the tokenizers trained here do.
        "always" is a rule of transformers. It is like "each", but skips a text that begins with a space.
        "first" is the other rule of transformers. It is like "always", but only for the start of the document.
        """
        text = text.replace(_ESCAPE, "")
        if not text:
            return []
        prefixed = starts_document
        if after_special:
            prefixed = self.prefix_rule != "first"
        if self.prefix_rule != "each" and text.startswith(" "):
            prefixed = False
        return self.encode_text(text, prefixed).tolist()

    def split_at_special_tokens(self, text: str) -> list[str]:
        """Split into [text, special token's name, text, ..., text]. Any of the texts may be empty."""
        return re.split(f"(?<!{_ESCAPE})({self._any_special_name})", text)

    def escape(self, text: str) -> str:
        """Mark the special tokens' names in `text`, so that they are encoded as plain text."""
        return re.sub(f"(?={self._any_special_name})", _ESCAPE, text)

    def strip_spaces_beside_special_tokens(self, text: str) -> str:
        for pattern in self.space_stripping_patterns:
            text = re.sub(f"(?<!{_ESCAPE}){pattern}", lambda found: found[0].strip(), text)
        return text

    @cached_property
    def _any_special_name(self) -> str:
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        return "|".join(map(re.escape, longest_first)) or "(?!)"  # The pattern (?!) never matches.

    def decode(self, ids: Iterable[int]) -> str:
        ids = list(ids)
        starts_document = [True, *(token == self.boundary_id for token in ids)]
        return b"".join(map(self.piece, ids, starts_document)).decode(errors="replace")

    def piece(self, token: int, starts_document: bool) -> bytes:
        """Return the token's bytes, without the dummy prefix at the start of a document."""
        if starts_document and self.dummy_prefix:
            return self.pieces[token].removeprefix(b" ")
        return self.pieces[token]

    @cached_property
    def begins_with_boundary(self) -> bool:
        """Whether a prompt starts with the boundary token, in sample.py, tasks and exports. A Usage overrides this."""
        return self.boundary_id is not None

    @cached_property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def end_id(self) -> int | None:
        return self.end_ids[0] if self.end_ids else None

    @property
    def start_id(self) -> int | None:
        """The bos token of Hugging Face's files. It is the boundary token, unless that opens each turn of a chat."""
        return self.imported.get("start_id", self.boundary_id)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for tokenizers whose ids mean the same, whatever else their files hold."""
        return hashlib.sha256(repr((self.pieces, self.dummy_prefix)).encode()).hexdigest()[:32]


class Decoder:
    """Decodes id by id, holding back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, starts_document: bool = True) -> None:
        self.tokenizer = tokenizer
        self.starts_document = starts_document
        self.pending = b""

    def push(self, token: int, skip: int = 0) -> str:
        """Return the text that `token` adds, without its first `skip` bytes."""
        piece = self.tokenizer.piece(token, self.starts_document and not skip)[skip:]
        self.starts_document = token == self.tokenizer.boundary_id
        text, used = codecs.utf_8_decode(self.pending + piece, "replace", False)
        self.pending = (self.pending + piece)[used:]
        return text

    def flush(self) -> str:
        text = self.pending.decode(errors="replace")
        self.pending = b""
        return text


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
        # If no piece spans a word and the spaces after it, each word can be encoded separately. Caching the words is
        # then several times faster than running the BPE merges again.
        keeps_spaces = self._unprefixed.normalize("  a\n ") == "  a\n ".replace(" ", SPACE_MARK)
        self._by_word = keeps_spaces and not any(b" " in piece.lstrip(b" ") for piece in self.pieces)
        self._words = _WordCache(self._unprefixed)

    def _piece(self, index: int) -> bytes:
        if self.model.is_control(index) or self.model.is_unknown(index):
            return b""
        piece = self.model.id_to_piece(index)
        if self.model.is_byte(index):  # Such a piece is written as <0x0A>.
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE_MARK, " ").encode()

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray:
        prefix = " " if starts_document and self.dummy_prefix else ""

        # A literal SPACE_MARK would decode as a space, so it is encoded as byte tokens.
        if SPACE_MARK in text:
            runs = []
            for part in (prefix + text).split(SPACE_MARK):
                runs += [self.encode_text(part, False), self._literal_mark]
            return np.concatenate(runs[:-1])

        # Encode word by word, unless the words are so long that they would only fill the cache.
        if self._by_word and 32 * text.count(" ") > len(text):
            # Cut before each run of spaces. The text holds no SPACE_MARK, so that can mark the cuts.
            words = (prefix + text).replace(" ", SPACE_MARK + " ").replace(" " + SPACE_MARK, " ").split(SPACE_MARK)
            return np.frombuffer(b"".join(map(self._words.__getitem__, words)), np.int32)

        processor = self.model if starts_document else self._unprefixed
        return np.array(processor.encode(text), np.int32)

    def blob_with(self, imported: Imported) -> bytes:
        """Return the blob with `imported` added as protobuf field 200, the first that sentencepiece leaves free."""
        content = _IMPORTED_MARK + json.dumps(imported).encode()
        # The length is a varint: it has seven bits in each byte, and the lowest bits come first.
        length = [len(content) >> shift & 0x7F | 0x80 for shift in (0, 7, 14)] + [len(content) >> 21]
        return self.blob + b"\xc2\x0c" + bytes(length) + content


class _WordCache(dict[str, bytes]):
    """Maps a word to its ids, as the bytes of an int32 array. A word is encoded when it is first looked up."""

    def __init__(self, model: SentencePieceProcessor) -> None:
        self.model = model

    def __missing__(self, word: str) -> bytes:
        if len(self) >= 2**18:
            self.clear()
        ids = self[word] = array("i", self.model.encode(word)).tobytes()
        return ids


class Characters(Tokenizer):
    """The blob is a JSON list with a character for each id, and "" for the boundary if there is one."""

    kind = "char"

    def __init__(self, blob: bytes) -> None:
        super().__init__(blob)
        characters = json.loads(blob)
        self.pieces = [character.encode() for character in characters]
        self.boundary_id = characters.index("") if "" in characters else None
        self.special_ids = {} if self.boundary_id is None else {"<s>": self.boundary_id}
        ids = {ord(character): index for index, character in enumerate(characters) if character}
        # The table maps a code point to its id, or to -1. Higher code points are clipped to the last entry.
        self._table = np.full(max(ids) + 2, -1, np.int32)
        self._table[list(ids)] = list(ids.values())

    def encode_text(self, text: str, starts_document: bool) -> np.ndarray:
        ids = self._table.take(np.frombuffer(text.encode("utf-32-le"), "<u4"), mode="clip")
        if (ids < 0).any():
            unknown = text[ids.argmin()]
            raise UserError(
                f"this character tokenizer has no id for {unknown!r} (U+{ord(unknown):04X}). "
                "Leave the character out, or prepare the data with --tokenizer=bpe, which takes any text."
            )
        return ids


def load_tokenizer(kind: str, blob: bytes, usage: Usage | None = None) -> Tokenizer:
    """The inverse of `Tokenizer.state`."""
    try:
        tokenizer = _class_of(kind)(blob)
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"the {kind} tokenizer cannot be read: its file is damaged or of another kind.") from None
    tokenizer.chat_template = usage["chat_template"] if usage else tokenizer.imported.get("chat_template")
    if usage:
        tokenizer.tuned_to_chat = usage["tuned_to_chat"]
        tokenizer.begins_with_boundary = usage["begins_with_boundary"]
    return tokenizer


def _class_of(kind: str) -> Callable[[bytes], Tokenizer]:
    if kind == "huggingface":
        from extras.huggingface.tokenizer import HuggingFaceTokenizer

        return HuggingFaceTokenizer
    if kind == "lengthmax":
        from extras.lengthmax import LengthMax

        return LengthMax
    if kind == "numbers":
        from extras.nanogpt.numbers import Numbers

        return Numbers
    if kind == "sentencepiece":
        return SentencePiece
    if kind == Characters.kind:
        return Characters
    raise UserError(f"this code has no tokenizer of the kind {kind}. Use the code that prepared the data.")


def tokenizers_match(one: Tokenizer, other: Tokenizer) -> bool:
    """Compare more than the ids, since a base model and its chat model differ only in their boundary or template."""
    if one.fingerprint != other.fingerprint:
        return False
    if one.boundary_id is None or other.boundary_id is None:  # Data without documents suits any boundary token.
        return True
    if one.imported and other.imported:
        same_template = one.imported.get("chat_template") == other.imported.get("chat_template")
        return one.boundary_id == other.boundary_id and same_template
    # A bare tokenizer.model has no template, and its bos token is the boundary.
    return one.start_id == other.start_id


def tokenizer_to_store(of_data: Tokenizer, of_base: Tokenizer | None, holds_conversations: bool) -> Tokenizer:
    """Return the tokenizer to save with a model trained on this data. `of_base` is the base model's, in a fine-tune."""
    # Keep the base model's tokenizer if it has information that the data's tokenizer lacks.
    kept = of_data
    if of_base and (of_data.boundary_id is None or (of_base.imported and not of_data.imported)):
        kept = of_base

    # Start from how the base model is prompted, and add what this data teaches.
    usage = of_base.state()["usage"] if of_base else None
    usage = usage or Usage(chat_template=None, tuned_to_chat=False, begins_with_boundary=False)
    if holds_conversations:
        from extras.chat.template import usage_after_tuning

        usage = usage_after_tuning(of_data, usage["chat_template"])
    elif of_data.boundary_id is not None:  # The model sees the boundary token before each document.
        usage["begins_with_boundary"] = True
    return load_tokenizer(kept.kind, kept.blob, usage)
