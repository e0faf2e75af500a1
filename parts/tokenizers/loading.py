"""Opening a stored tokenizer of any kind."""

from parts.errors import UserError
from parts.tokenizers.base import Tokenizer

FILE_NAMES = {
    "sentencepiece": "tokenizer.model",
    "char": "characters.json",
    "lengthmax": "lengthmax.json",
    "huggingface": "huggingface.json",
    "numbers": "numbers.json",
}
_CLASSES = {"sentencepiece": "SentencePiece", "char": "Characters", "lengthmax": "LengthMax", "numbers": "Numbers"}
_CLASSES["huggingface"] = "HuggingFaceTokenizer"


def load_tokenizer(kind: str, blob: bytes) -> Tokenizer:
    """The inverse of `Tokenizer.state`. Only the file of that kind is imported."""
    try:
        name, file = _CLASSES[kind], "characters" if kind == "char" else kind
        return getattr(__import__(f"parts.tokenizers.{file}", fromlist=[name]), name)(blob)
    except (RuntimeError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"the {kind} tokenizer cannot be read: its file is damaged or of another kind.") from None


def tokenizers_match(one: Tokenizer, other: Tokenizer) -> bool:
    """A base model and its chat model have the same ids, and differ only in their boundary or template."""
    if one.fingerprint != other.fingerprint:
        return False
    if one.boundary_id is None or other.boundary_id is None:  # one long text suits any boundary
        return True
    if one.imported and other.imported:
        return one.boundary_id == other.boundary_id and one.chat_template == other.chat_template
    return one.start_id == other.start_id  # format 1 kept no template, and took any bos token for the boundary
