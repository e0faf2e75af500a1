"""Holding a conversation: the turns so far, put to the model in its chat template."""

from collections.abc import Iterator

from parts.errors import note
from parts.generation import Generator
from parts.tokenizers.chat import Message, encode_prompt, reply_end_ids


class Chat:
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
        generator = self.generator
        turns, ids = self._fit([*self.turns, Message(role="user", content=question)], max_new_tokens)
        # Our template puts nothing before a reply. Others may put a space there, which is not part of it.
        generator.set_prompt(ids, starts_document=generator.tokenizer.chat_template is not None)
        reply = ""
        for texts in generator.stream(max_new_tokens):
            reply += texts[0]
            yield texts
        self.turns = [*turns, Message(role="assistant", content=reply)]

    def _fit(self, turns: list[Message], max_new_tokens: int) -> tuple[list[Message], list[int]]:
        """The latest turns that leave room for a reply, and the ids that ask for it."""
        tokenizer, block_size = self.generator.tokenizer, self.generator.model.config.block_size
        room = block_size - min(max_new_tokens, block_size // 4)
        for first in range(0, len(turns), 2):
            ids = encode_prompt(tokenizer, self.opening + turns[first:]).tolist()
            if len(ids) <= room:
                break
        if first > 0:
            note(f"the context of {block_size} tokens is full: the model forgets its {first} oldest turns")
        if len(ids) > block_size:
            note(f"the prompt is longer than the context: the model sees its last {block_size} tokens")
        return turns[first:], ids
