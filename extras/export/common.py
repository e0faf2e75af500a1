"""What the formats of export.py share. Each has write(export, path), and read(path) as its program would."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeGuard

from extras.huggingface.architecture import Architecture
from extras.huggingface.tokenizer import HuggingFaceTokenizer
from extras.huggingface.weights import Weights
from parts.errors import UserError
from parts.tokenizer import SentencePiece, Tokenizer

# Qwen's and Llama 3's tokenizers split text alike, but for how many digits go together.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SIGNS_AND_SPACES = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITTING_RULES = {  # llama.cpp's name for each series of steps
    ("gpt-2's pattern",): "gpt-2",
    ("single digits", "gpt-2's pattern"): "smollm",
    (_WORDS + r"\p{N}" + _SIGNS_AND_SPACES, "bytes"): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _SIGNS_AND_SPACES, "bytes"): "llama-bpe",
}


@dataclass
class Export:
    architecture: Architecture
    weights: Weights  # under Hugging Face's names, each matrix as (outputs, inputs)
    tokenizer: Tokenizer
    dtype: str


def end_ids(tokenizer: Tokenizer) -> list[int]:
    """Every id at which sample.py stops. The first is the one that the model was taught to write."""
    if tokenizer.imported or tokenizer.kind == "huggingface":
        ends = [*tokenizer.end_ids, tokenizer.boundary_id]
    else:  # In the data prepared here, a document ends where the next one begins.
        ends = [tokenizer.boundary_id, *tokenizer.end_ids]
    if tokenizer.chat_template:
        from extras.chat.template import reply_end_ids

        has_our_template = not tokenizer.imported.get("chat_template")
        if tokenizer.tuned_to_chat or has_our_template:
            return reply_end_ids(tokenizer)
        with suppress(UserError):  # A template that cannot be run here is still exported.
            ends += reply_end_ids(tokenizer)
    return [index for index in dict.fromkeys(ends) if index is not None]


def refuse(target: str, features: Mapping[str, object], way_out: str = "Use --format=hf --with_code=True") -> None:
    """Fail, naming those of the `features` that are present."""
    if present := [feature for feature, is_present in features.items() if is_present]:
        raise UserError(f"{target} cannot represent: {'; '.join(present)}. {way_out}, or see docs/using.md.")


def is_llama_bpe(tokenizer: Tokenizer) -> TypeGuard[SentencePiece]:
    """Whether it is a lossless sentencepiece BPE with Llama's layout of ids, which is what the targets implement."""
    if not isinstance(tokenizer, SentencePiece):
        return False
    specials_then_bytes = [b""] * 3 + [bytes([byte]) for byte in range(256)]
    has_layout = tokenizer.pieces[:259] == specials_then_bytes and tokenizer.boundary_id == 1
    # BPE's scores are ranks, and a unigram model's are log-probabilities.
    is_bpe = all(tokenizer.model.get_score(index).is_integer() for index in range(tokenizer.vocab_size))
    awkward = "  a\n\n\tb  \ufb01"
    is_lossless = tokenizer.decode(tokenizer.encode(awkward)) == awkward
    return has_layout and is_bpe and is_lossless and tokenizer.dummy_prefix


def splitting_rule(tokenizer: Tokenizer) -> str | None:
    """llama.cpp's name for the way that a byte-level BPE splits words, if it is one of those known here."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return None
    splitter = tokenizer.definition["pre_tokenizer"] or {"type": None}
    steps = []
    for step in splitter.get("pretokenizers", [splitter]):
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            steps.append("gpt-2's pattern" if step.get("use_regex", True) else "bytes")
        elif step["type"] == "Digits" and step["individual_digits"]:
            steps.append("single digits")
        elif step["type"] == "Split" and step["behavior"] == "Isolated":
            steps.append(step["pattern"].get("Regex"))
        else:
            return None
    rule = _SPLITTING_RULES.get(tuple(steps))
    normalizer = tokenizer.definition["normalizer"]
    is_qwens_nfc = rule == "qwen2" and normalizer == {"type": "NFC"}  # which llama.cpp does without
    return rule if not normalizer or is_qwens_nfc else None
