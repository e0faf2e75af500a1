"""Chatting with a model, for sample.py --chat."""

from collections.abc import Iterator

from extras.chat.template import Message, encode_prompt, reply_end_ids, simple_template, template_of
from parts.errors import UserError, note
from parts.generation import Generator


class Chat:
    """The turns so far, put to the model in its chat template."""

    def __init__(self, generator: Generator, system: str = "") -> None:
        self.generator = generator
        generator.end_ids = set(reply_end_ids(generator.tokenizer))
        self.opening = [Message(role="system", content=system)] if system else []
        self.turns: list[Message] = []  # questions and replies, in turn

    def reset(self) -> None:
        self.turns = []

    def state(self) -> list[Message]:
        return list(self.turns)

    def restore(self, state: list[Message]) -> None:
        self.turns = list(state)

    def reply(self, question: str, max_new_tokens: int) -> Iterator[list[str]]:
        """As Generator.stream. The conversation goes on from the first row's reply."""
        generator, tokenizer = self.generator, self.generator.tokenizer
        turns, ids = self._fit([*self.turns, Message(role="user", content=question)], max_new_tokens)
        # Our template puts nothing before a reply. Others may put a space there, which is not part of it.
        generator.set_prompt(ids, starts_document=template_of(tokenizer) != simple_template(tokenizer))
        reply = ""
        for texts in generator.stream(max_new_tokens):
            reply += texts[0]
            yield texts
        self.turns = [*turns, Message(role="assistant", content=reply)]

    def _fit(self, turns: list[Message], max_new_tokens: int) -> tuple[list[Message], list[int]]:
        """The latest turns that leave room for a reply, and the ids that ask for it."""
        context = self.generator.context
        room = context - min(max_new_tokens, context // 4)
        for first in range(0, len(turns), 2):
            ids = encode_prompt(self.generator.tokenizer, self.opening + turns[first:]).tolist()
            if len(ids) <= room:
                break
        if len(ids) > context:  # cutting it would lose the template's start, and the system message
            asked = "the system message and the question take" if self.opening else "the question takes"
            raise UserError(f"{asked} {len(ids):,} tokens, and the model's context is {context:,}. Write less.")
        if first > 0:
            note(f"the context of {context:,} tokens is full: the model forgets its {first} oldest turns")
        return turns[first:], ids
