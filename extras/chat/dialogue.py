"""Chatting with a model, for sample.py --chat."""

from collections.abc import Iterator

from extras.chat.template import Message, encode_prompt, reply_end_ids, simple_template, template_of
from parts.errors import UserError, note
from parts.generation import Generator


class Chat:
    """Keeps the turns of a conversation, and prompts the model with them in its chat template."""

    def __init__(self, generator: Generator, system: str = "") -> None:
        self.generator = generator
        generator.end_ids = set(reply_end_ids(generator.tokenizer))
        self.opening = [Message(role="system", content=system)] if system else []
        self.turns: list[Message] = []  # Questions and replies alternate.

    def reset(self) -> None:
        self.turns = []

    def state(self) -> list[Message]:
        return list(self.turns)

    def restore(self, state: list[Message]) -> None:
        self.turns = list(state)

    def reply(self, question: str, max_new_tokens: int) -> Iterator[list[str]]:
        """Yields text as Generator.stream does. The conversation goes on from the first row's reply."""
        generator = self.generator
        tokenizer = generator.tokenizer
        turns, ids = self._fit_context([*self.turns, Message(role="user", content=question)], max_new_tokens)

        # Our template puts nothing before a reply. Others may put a space there, which is not part of the reply.
        has_own_template = template_of(tokenizer) != simple_template(tokenizer)
        generator.set_prompt(ids, starts_document=has_own_template)
        reply = ""
        for texts in generator.stream(max_new_tokens):
            reply += texts[0]
            yield texts
        self.turns = [*turns, Message(role="assistant", content=reply)]

    def _fit_context(self, turns: list[Message], max_new_tokens: int) -> tuple[list[Message], list[int]]:
        """Drops the oldest turns until there is room for a reply. Returns the remaining turns and the prompt's ids."""
        context = self.generator.context
        room = context - min(max_new_tokens, context // 4)
        for first in range(0, len(turns), 2):
            ids = encode_prompt(self.generator.tokenizer, self.opening + turns[first:]).tolist()
            if len(ids) <= room:
                break
        if len(ids) > context:  # Truncating the prompt would lose the template's start and the system message.
            asked = "the system message and the question take" if self.opening else "the question takes"
            raise UserError(f"{asked} {len(ids):,} tokens, and the model's context is {context:,}. Write less.")
        if first > 0:
            note(f"the context of {context:,} tokens is full: the model forgets its {first} oldest turns")
        return turns[first:], ids
