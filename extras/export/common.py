"""Helpers for the formats of export.py.

Each format has `write(export, path)`, and `read(path)`, which reads the files back as the target program would.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeGuard

from extras.huggingface.architecture import Architecture
from extras.huggingface.tokenizer import HuggingFaceTokenizer
from extras.huggingface.weights import Weights
from parts.errors import UserError
from parts.tokenizer import SentencePiece, Tokenizer

# Qwen's and Llama 3's tokenizers split text with the same regex, except for how many digits stay together.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SIGNS_AND_SPACES = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITTING_RULES = {  # llama.cpp's name for each sequence of pre-tokenizer steps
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
    """Return every id at which sample.py stops. The first is the one that the model was trained to write."""
    if tokenizer.imported or tokenizer.kind == "huggingface":
        ends = [*tokenizer.end_ids, tokenizer.boundary_id]
    else:  # In the data prepared here, a document ends where the next one begins.
        ends = [tokenizer.boundary_id, *tokenizer.end_ids]

    # A chat model also stops at the end of a reply.
    if tokenizer.chat_template:
        from extras.chat.template import reply_end_ids

        has_our_template = not tokenizer.imported.get("chat_template")
        if tokenizer.tuned_to_chat or has_our_template:
            return reply_end_ids(tokenizer)
        with suppress(UserError):  # A template that cannot be run here is still exported.
            ends += reply_end_ids(tokenizer)
    return [index for index in dict.fromkeys(ends) if index is not None]


def refuse(target: str, features: Mapping[str, object], way_out: str = "Use --format=hf --with_code=True") -> None:
    """Raise a UserError that names each of the `features` whose value is true. Do nothing if there is none."""
    present = [feature for feature, is_present in features.items() if is_present]
    if present:
        raise UserError(f"{target} cannot represent: {'; '.join(present)}. {way_out}, or see docs/using.md.")


def is_llama_bpe(tokenizer: Tokenizer) -> TypeGuard[SentencePiece]:
    """Whether the tokenizer is a lossless sentencepiece BPE with Llama's layout of ids, as the targets assume."""
    if not isinstance(tokenizer, SentencePiece):
        return False

    # Llama's vocabulary starts with <unk>, <s> and </s>, followed by the 256 bytes.
    specials_then_bytes = [b""] * 3 + [bytes([byte]) for byte in range(256)]
    has_layout = tokenizer.pieces[:259] == specials_then_bytes and tokenizer.boundary_id == 1
    # BPE's scores are ranks, and a unigram model's are log-probabilities.
    is_bpe = all(tokenizer.model.get_score(index).is_integer() for index in range(tokenizer.vocab_size))
    # A tokenizer that normalizes text would change these spaces or the ligature.
    test_text = "  a\n\n\tb  \ufb01"
    is_lossless = tokenizer.decode(tokenizer.encode(test_text)) == test_text
    return has_layout and is_bpe and is_lossless and tokenizer.dummy_prefix


def splitting_rule(tokenizer: Tokenizer) -> str | None:
    """Return llama.cpp's name for a byte-level BPE's pre-tokenizer, or None if it is not in _SPLITTING_RULES."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return None

    # Describe each step of the pre-tokenizer, and look the sequence up.
    pre_tokenizer = tokenizer.definition["pre_tokenizer"] or {"type": None}
    steps = []
    for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            steps.append("gpt-2's pattern" if step.get("use_regex", True) else "bytes")
        elif step["type"] == "Digits" and step["individual_digits"]:
            steps.append("single digits")
        elif step["type"] == "Split" and step["behavior"] == "Isolated":
            steps.append(step["pattern"].get("Regex"))
        else:
            return None
    rule = _SPLITTING_RULES.get(tuple(steps))

    # llama.cpp applies no normalizer. Only Qwen's NFC is accepted, because llama.cpp runs Qwen without it.
    normalizer = tokenizer.definition["normalizer"]
    is_qwens_nfc = rule == "qwen2" and normalizer == {"type": "NFC"}
    if normalizer and not is_qwens_nfc:
        return None
    return rule
