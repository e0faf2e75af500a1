"""Tokenizing conversations, with a model's own chat template or with a simple one of ours."""

import json
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from itertools import compress
from typing import NoReturn, TypedDict

import jinja2
import numpy as np
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from parts.documents import Turn
from parts.errors import UserError
from parts.tokenizer import Tokenizer, Usage

TEMPLATE_TEXT = "system\nuser\nassistant\n"  # Our template adds only this text. A character tokenizer must know it.
_PLACEHOLDER = "\ud801"  # This stands in for a reply. It is a lone surrogate, which no valid text contains.


class Message(TypedDict):
    role: str  # system, user or assistant
    content: str


def template_of(tokenizer: Tokenizer) -> str:
    """The tokenizer's chat template, as the Jinja source that transformers and llama.cpp take."""
    template = tokenizer.chat_template or tokenizer.imported.get("chat_template") or simple_template(tokenizer)
    if template:
        return template
    raise UserError(
        "this tokenizer has no special token with which to end a turn, so it cannot hold a conversation. "
        "Prepare the data with --tokenizer=bpe."
    )


def simple_template(tokenizer: Tokenizer) -> str | None:
    """Our template, which needs no new tokens. It is None if the tokenizer has no token that could end a turn.

    It writes the boundary token, and then for each turn its role, a newline, its text and an end token.
    """
    names = _special_token_names(tokenizer)
    candidates = [*tokenizer.end_ids, tokenizer.special_ids.get("</s>"), tokenizer.boundary_id]
    ends = [names[index] for index in candidates if index in names]
    if not ends:
        return None
    reply_end = ends[0]

    # A pre-trained model ignores the text before an end-of-document token, so questions end with another if possible.
    turn_ends = [name for name in ("<|im_end|>", "<|eot_id|>") if name in tokenizer.special_ids]
    question_end = turn_ends[0] if turn_ends else reply_end
    start = names.get(tokenizer.boundary_id, "")
    return (
        "{{ " + repr(start) + " }}"
        "{% for message in messages %}"
        "{{ message['role'] + '\\n' + message['content'] }}"
        "{{ " + repr(reply_end) + " if message['role'] == 'assistant' else " + repr(question_end) + " }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
    )


def usage_after_tuning(tokenizer: Tokenizer, earlier_template: str | None) -> Usage:
    """How to prompt a model that has been trained on conversations with this tokenizer."""
    template = template_of(tokenizer)
    if earlier_template not in (None, template):
        raise UserError("these conversations are not in the model's chat template. Prepare with --tokenizer=MODEL.")
    first_id = int(encode_prompt(tokenizer, [Message(role="user", content="")])[0])
    return Usage(chat_template=template, tuned_to_chat=True, begins_with_boundary=first_id == tokenizer.boundary_id)


def special_ids_of_template(tokenizer: Tokenizer) -> list[int]:
    """The special tokens that the chat template writes. There are none if a conversation cannot be encoded."""
    exchange = [Message(role="user", content="?"), Message(role="assistant", content="!")]
    try:
        ids, _ = encode_conversation(tokenizer, exchange)
    except UserError:
        return []
    return sorted(set(ids.tolist()) & set(tokenizer.special_ids.values()))


def encode_prompt(tokenizer: Tokenizer, messages: Sequence[Message]) -> np.ndarray:
    """The ids of the prompt for the next reply. The template adds the boundary token if the model expects one."""
    text = render(tokenizer, _escaped(tokenizer, messages), ask_for_reply=True)
    return tokenizer.encode(text, special_tokens=True)


def encode_turns(tokenizer: Tokenizer, turns: tuple[Turn, ...]) -> tuple[np.ndarray, list[tuple[int, int, int]]]:
    """Returns the ids, and (start, end, size in bytes) for each reply."""
    messages = [Message(role=role, content=content) for role, content in turns]
    ids, scored = encode_conversation(tokenizer, messages)

    # A reply is a run of scored ids, so `scored` changes at its start and at its end.
    changes = np.flatnonzero(np.diff(scored, prepend=False, append=False))
    spans = changes.reshape(-1, 2).tolist()
    sizes = [len(content.encode()) for role, content in turns if role == "assistant"]
    if len(sizes) != len(spans):  # The template has joined two replies, so their bytes are counted from the ids.
        sizes = [sum(len(tokenizer.pieces[index]) for index in ids[start:end]) for start, end in spans]
    return ids, [(start, end, size) for (start, end), size in zip(spans, sizes, strict=True)]


def encode_conversation(tokenizer: Tokenizer, messages: Sequence[Message]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids, and a mask of those that are scored: each reply, and the token that ends its turn."""
    # Render the conversation, and find the character at which each reply starts.
    messages = _escaped(tokenizer, messages)
    text = render(tokenizer, messages)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    reply_starts = [_reply_start(tokenizer, messages, index, text) for index in replies]
    end_of_turn = reply_end_ids(tokenizer)[0]

    # Tokenize the text part by part. Plain text and special tokens alternate.
    ids: list[int] = []
    scored: list[bool] = []
    offset = 0
    in_reply = False
    for index, part in enumerate(tokenizer.split_at_special_tokens(text)):
        is_special_token = index % 2 == 1
        if is_special_token:
            ids.append(tokenizer.special_ids[part])
            scored.append(in_reply)
            if ids[-1] == end_of_turn:
                in_reply = False
        elif reply_starts and reply_starts[0] <= offset + len(part):  # A reply starts in this part.
            cut = reply_starts.pop(0) - offset
            before, reply = _encode_in_two(tokenizer, part, cut, after_special=index > 0)
            ids += before + reply
            scored += [False] * len(before) + [True] * len(reply)
            in_reply = True
        else:
            part_ids = tokenizer.encode_segment(part, True, after_special=index > 0)
            ids += part_ids
            scored += [in_reply] * len(part_ids)
        offset += len(part)

    scored_ids = list(compress(ids, scored))
    if scored_ids.count(end_of_turn) != len(replies):
        raise UserError("the chat template does not end the earlier replies with the token that ends the last.")
    return np.array(ids, np.int32), np.array(scored, bool)


@lru_cache(4)
def reply_end_ids(tokenizer: Tokenizer) -> list[int]:
    """The ids that end a reply. The first is the one that the template puts after a reply."""
    exchange = [Message(role="user", content="?"), Message(role="assistant", content=_PLACEHOLDER)]
    _, _, text_after_reply = render(tokenizer, exchange).partition(_PLACEHOLDER)
    after_reply = tokenizer.split_at_special_tokens(text_after_reply)  # [text, special token, text, ...]
    if len(after_reply) == 1:
        raise UserError("this model's chat template ends a reply with no special token. Choose another model.")
    ends = [tokenizer.special_ids[after_reply[1]], *tokenizer.end_ids, tokenizer.boundary_id]
    return [index for index in dict.fromkeys(ends) if index is not None]


def _special_token_names(tokenizer: Tokenizer) -> dict[int | None, str]:
    return {index: name for name, index in tokenizer.special_ids.items()}


def _escaped(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Message]:
    """Only the template writes special tokens. Their names inside a message stay text."""
    return [Message(role=m["role"], content=tokenizer.escape(m["content"])) for m in messages]


def _reply_start(tokenizer: Tokenizer, messages: Sequence[Message], index: int, text: str) -> int:
    """The offset in `text`, the rendered conversation, at which the model starts to write message `index`."""
    # Usually the conversation starts with the prompt for this reply.
    if index > 0:
        prompt = render(tokenizer, messages[:index], ask_for_reply=True)
        if text.startswith(prompt):
            return len(prompt)

    # Some templates write a turn differently once later turns follow it. A placeholder then shows where the reply is.
    marked = [*messages[:index], Message(role="assistant", content=_PLACEHOLDER), *messages[index + 1 :]]
    before, found, _ = render(tokenizer, marked).partition(_PLACEHOLDER)
    if not found or not text.startswith(before):
        raise UserError(f"the chat template leaves no way to tell where turn {index + 1}, a reply, begins.")
    return len(before)


def _encode_in_two(tokenizer: Tokenizer, text: str, cut: int, after_special: bool) -> tuple[list[int], list[int]]:
    """Returns the ids before character `cut`, and the rest. A token that spans the cut belongs to the rest."""
    before = tokenizer.encode_segment(text[:cut], True, after_special)
    if tokenizer.kind == "lengthmax":  # Its tokens would often span the cut, but a prompt never ends inside a token.
        return before, tokenizer.encode_segment(text[cut:], False, False)
    whole = tokenizer.encode_segment(text, True, after_special)
    while whole[: len(before)] != before:
        before.pop()
    return before, whole[len(before) :]


def render(tokenizer: Tokenizer, messages: Sequence[Message], ask_for_reply: bool = False) -> str:
    """Writes the conversation as text. With `ask_for_reply`, the text ends where the next reply would start."""
    names = _special_token_names(tokenizer)
    token_ids = {"bos_token": tokenizer.start_id, "eos_token": tokenizer.end_id, "pad_token": tokenizer.pad_id}
    tokens = {variable: names[index] for variable, index in token_ids.items() if index in names}
    source = template_of(tokenizer)
    try:
        text = _compile(source).render(
            messages=messages, add_generation_prompt=ask_for_reply, tools=None, documents=None, **tokens
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise UserError(f"the model's chat template fails on this conversation: {error}") from None
    return tokenizer.strip_spaces_beside_special_tokens(text)


class _GenerationTag(Extension):
    """Some templates put {% generation %} around replies. It writes nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(4)
def _compile(source: str) -> jinja2.Template:
    """Compiles a template with the options and functions that transformers gives its templates."""

    def refuse(reason: str) -> NoReturn:
        raise ValueError(reason)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    functions = {"raise_exception": refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return sandbox.from_string(source, functions)
