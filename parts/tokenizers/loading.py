"""Opening a stored tokenizer of any kind, and choosing what a checkpoint stores."""

from collections.abc import Callable

from parts.errors import UserError
from parts.tokenizers.base import Tokenizer, Usage
from parts.tokenizers.characters import Characters
from parts.tokenizers.chat import Message, encode_prompt, template_of
from parts.tokenizers.huggingface import HuggingFaceTokenizer
from parts.tokenizers.lengthmax import LengthMax
from parts.tokenizers.numbers import Numbers
from parts.tokenizers.sentencepiece import SentencePiece

FILE_NAMES = {
    "sentencepiece": "tokenizer.model",
    "char": "characters.json",
    "lengthmax": "lengthmax.json",
    "huggingface": "huggingface.json",
    "numbers": "numbers.json",
}
_CLASSES: dict[str, Callable[[bytes], Tokenizer]] = {
    each.kind: each for each in (SentencePiece, Characters, LengthMax, HuggingFaceTokenizer, Numbers)
}


def load_tokenizer(kind: str, blob: bytes, usage: Usage | None = None) -> Tokenizer:
    """The inverse of `Tokenizer.state`."""
    try:
        tokenizer = _CLASSES[kind](blob)
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"the {kind} tokenizer cannot be read: its file is damaged or of another kind.") from None
    tokenizer.chat_template = usage["chat_template"] if usage else tokenizer.imported.get("chat_template")
    if usage:
        tokenizer.tuned_to_chat = usage["tuned_to_chat"]
        tokenizer.begins_with_boundary = usage["begins_with_boundary"]
    return tokenizer


def tokenizers_match(one: Tokenizer, other: Tokenizer) -> bool:
    """A base model and its chat model have the same ids, and differ only in their boundary or template."""
    if one.fingerprint != other.fingerprint:
        return False
    if one.boundary_id is None or other.boundary_id is None:  # one long text suits any boundary
        return True
    if one.imported and other.imported:
        same_template = one.imported.get("chat_template") == other.imported.get("chat_template")
        return one.boundary_id == other.boundary_id and same_template
    return one.start_id == other.start_id  # a bare tokenizer.model has no template, and its bos token is the boundary


def tokenizer_to_store(of_data: Tokenizer, of_base: Tokenizer | None, holds_conversations: bool) -> Tokenizer:
    """That of a model which is trained on this data, from scratch or from stored weights whose tokenizer matches."""
    kept = of_data
    if of_base and (of_data.boundary_id is None or (of_base.imported and not of_data.imported)):
        kept = of_base  # it knows more
    usage = of_base.state()["usage"] if of_base else None
    usage = usage or Usage(chat_template=None, tuned_to_chat=False, begins_with_boundary=False)
    if holds_conversations:
        template = template_of(of_data)
        if usage["chat_template"] not in (None, template):
            raise UserError("these conversations are not in the model's chat template. Prepare with --tokenizer=MODEL.")
        first = int(encode_prompt(of_data, [Message(role="user", content="")])[0])
        usage = Usage(chat_template=template, tuned_to_chat=True, begins_with_boundary=first == of_data.boundary_id)
    elif of_data.boundary_id is not None:  # it stands before each document
        usage["begins_with_boundary"] = True
    return load_tokenizer(kept.kind, kept.blob, usage)
