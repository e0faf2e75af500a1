"""Conversations as ids, by a model's own chat template or by a simple one of ours."""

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

TEMPLATE_TEXT = "system\nuser\nassistant\n"  # all that our template adds, which a character tokenizer must know
_PLACEHOLDER = "\ud801"  # stands in for a reply; no valid text holds it


class Message(TypedDict):
    role: str  # system, user or assistant
    content: str


def template_of(tokenizer: Tokenizer) -> str:
    """In jinja, as transformers and llama.cpp take it."""
    if template := tokenizer.chat_template or tokenizer.imported.get("chat_template") or simple_template(tokenizer):
        return template
    raise UserError(
        "this tokenizer has no special token with which to end a turn, so it cannot hold a conversation. "
        "Prepare the data with --tokenizer=bpe."
    )


def simple_template(tokenizer: Tokenizer) -> str | None:
    """The boundary, then for each turn its role, a newline, its text and an end token. It needs no new ids."""
    names = _names(tokenizer)
    candidates = [*tokenizer.end_ids, tokenizer.special_ids.get("</s>"), tokenizer.boundary_id]
    ends = [names[index] for index in candidates if index in names]
    if not ends:
        return None
    # A pre-trained model overlooks what stands before the end of a document, so a question ends otherwise if it can.
    other_ends = [name for name in ("<|im_end|>", "<|eot_id|>") if name in tokenizer.special_ids] or ends
    start = names.get(tokenizer.boundary_id, "")
    return (
        "{{ " + repr(start) + " }}"
        "{% for message in messages %}"
        "{{ message['role'] + '\\n' + message['content'] }}"
        "{{ " + repr(ends[0]) + " if message['role'] == 'assistant' else " + repr(other_ends[0]) + " }}"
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
    """The special tokens that the chat template writes; none if the tokenizer cannot encode a conversation."""
    exchange = [Message(role="user", content="?"), Message(role="assistant", content="!")]
    try:
        ids, _ = encode_conversation(tokenizer, exchange)
    except UserError:
        return []
    return sorted(set(ids.tolist()) & set(tokenizer.special_ids.values()))


def encode_prompt(tokenizer: Tokenizer, messages: Sequence[Message]) -> np.ndarray:
    """The ids that ask for the next reply. The template has put in any boundary that the model expects."""
    text = render(tokenizer, _escaped(tokenizer, messages), ask_for_reply=True)
    return tokenizer.encode(text, special_tokens=True)


def encode_turns(tokenizer: Tokenizer, turns: tuple[Turn, ...]) -> tuple[np.ndarray, list[tuple[int, int, int]]]:
    """The ids, and for each reply where it starts and ends among them and how many bytes it has."""
    ids, scored = encode_conversation(tokenizer, [Message(role=r, content=said) for r, said in turns])
    edges = np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2).tolist()
    sizes = [len(said.encode()) for role, said in turns if role == "assistant"]
    if len(sizes) != len(edges):  # the template has run two replies together
        sizes = [sum(len(tokenizer.pieces[index]) for index in ids[start:end]) for start, end in edges]
    return ids, [(start, end, size) for (start, end), size in zip(edges, sizes, strict=True)]


def encode_conversation(tokenizer: Tokenizer, messages: Sequence[Message]) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and for each whether it is scored: those of the replies, each with the token that ends its turn."""
    messages = _escaped(tokenizer, messages)
    text = render(tokenizer, messages)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    starts = [_reply_start(tokenizer, messages, index, text) for index in replies]
    end_of_turn = reply_end_ids(tokenizer)[0]
    ids: list[int] = []
    scored: list[bool] = []
    offset, in_reply = 0, False
    for index, part in enumerate(tokenizer.split_at_special_tokens(text)):
        if index % 2:
            ids.append(tokenizer.special_ids[part])
            scored.append(in_reply)
            in_reply = in_reply and ids[-1] != end_of_turn
        elif starts and starts[0] <= offset + len(part):
            before, reply = _encode_in_two(tokenizer, part, starts.pop(0) - offset, after_special=index > 0)
            ids += before + reply
            scored += [False] * len(before) + [True] * len(reply)
            in_reply = True
        else:
            stretch = tokenizer.encode_stretch(part, True, after_special=index > 0)
            ids += stretch
            scored += [in_reply] * len(stretch)
        offset += len(part)
    if list(compress(ids, scored)).count(end_of_turn) != len(replies):
        raise UserError("the chat template does not end the earlier replies with the token that ends the last.")
    return np.array(ids, np.int32), np.array(scored, bool)


@lru_cache(4)
def reply_end_ids(tokenizer: Tokenizer) -> list[int]:
    """The ids at which a reply is over. The first is the one that the template puts after it."""
    exchange = [Message(role="user", content="?"), Message(role="assistant", content=_PLACEHOLDER)]
    after_reply = tokenizer.split_at_special_tokens(render(tokenizer, exchange).partition(_PLACEHOLDER)[2])
    if len(after_reply) == 1:
        raise UserError("this model's chat template ends a reply with no special token. Choose another model.")
    ends = [tokenizer.special_ids[after_reply[1]], *tokenizer.end_ids, tokenizer.boundary_id]
    return [index for index in dict.fromkeys(ends) if index is not None]


def _names(tokenizer: Tokenizer) -> dict[int | None, str]:
    return {index: name for name, index in tokenizer.special_ids.items()}


def _escaped(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Message]:
    """Only the template writes special tokens. Their names inside a message stay text."""
    return [Message(role=m["role"], content=tokenizer.escape(m["content"])) for m in messages]


def _reply_start(tokenizer: Tokenizer, messages: Sequence[Message], index: int, text: str) -> int:
    """Where in `text`, the whole conversation, the model takes over to write message `index`."""
    if index > 0:
        prompt = render(tokenizer, messages[:index], ask_for_reply=True)
        if text.startswith(prompt):
            return len(prompt)
    # Some templates write a turn in another way once later turns follow it.
    marked = [*messages[:index], Message(role="assistant", content=_PLACEHOLDER), *messages[index + 1 :]]
    before, found, _ = render(tokenizer, marked).partition(_PLACEHOLDER)
    if not found or not text.startswith(before):
        raise UserError(f"the chat template leaves no way to tell where turn {index + 1}, a reply, begins.")
    return len(before)


def _encode_in_two(tokenizer: Tokenizer, text: str, cut: int, after_special: bool) -> tuple[list[int], list[int]]:
    """The ids before `cut` and from there on. A token that lies across it goes with the second."""
    before = tokenizer.encode_stretch(text[:cut], True, after_special)
    if tokenizer.kind == "lengthmax":  # its tokens would often lie across, and no prompt ends within a token
        return before, tokenizer.encode_stretch(text[cut:], False, False)
    whole = tokenizer.encode_stretch(text, True, after_special)
    while whole[: len(before)] != before:
        before.pop()
    return before, whole[len(before) :]


def render(tokenizer: Tokenizer, messages: Sequence[Message], ask_for_reply: bool = False) -> str:
    names = _names(tokenizer)
    roles = {"bos_token": tokenizer.start_id, "eos_token": tokenizer.end_id, "pad_token": tokenizer.pad_id}
    tokens = {role: names[index] for role, index in roles.items() if index in names}
    source = template_of(tokenizer)
    try:
        text = _compile(source).render(
            messages=messages, add_generation_prompt=ask_for_reply, tools=None, documents=None, **tokens
        )
    except Exception as error:  # a template is somebody's program, and can fail in any way
        raise UserError(f"the model's chat template fails on this conversation: {error}") from None
    return tokenizer.swallow_spaces(text)


class _GenerationTag(Extension):
    """Some templates put {% generation %} around replies. It writes nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(4)
def _compile(source: str) -> jinja2.Template:
    """With the options and the functions that templates written for transformers count on."""

    def refuse(reason: str) -> NoReturn:
        raise ValueError(reason)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    functions = {"raise_exception": refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    return sandbox.from_string(source, functions)
