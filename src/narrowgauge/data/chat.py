"""Turns a generative model's texts and chats into tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from narrowgauge.data.passages import Tokens
from narrowgauge.data.tokenizer import Message, Tokenizer
from narrowgauge.errors import DataError


@dataclass(frozen=True)
class ChatTokenizer:
    """A tokenizer, with the chat template that was saved with it."""

    tokenizer: Tokenizer

    def encode(self, text: str, special: bool = False) -> Tokens:
        """Tokenize a text. `special` adds the tokens with which the model's texts begin and end."""
        return tuple(self.tokenizer.encode([_valid(text)], special).ids)

    def encode_reply(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode_reply(_valid(text)))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens)

    @cached_property
    def frame(self) -> tuple[Tokens, Tokens]:
        """Return the special tokens that go before a text, and those that go after it."""
        bare, framed = self.encode("a"), self.encode("a", special=True)
        position = framed.index(bare[0]) if bare else len(framed)
        return framed[:position], framed[position + len(bare) :]

    @property
    def conventions(self) -> tuple[object, ...]:
        """Return what two copies of a tokenizer must share, however each was saved."""
        return self.tokenizer.vocabulary, self.frame, str(self.tokenizer.template or "").strip()

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.template)

    def chat(
        self, messages: Sequence[Message], awaits_reply: bool, context: Mapping[str, Any]
    ) -> Tokens:
        """Tokenize a chat, whose `context` may hold its `tools` and `documents`.

        A DataError's text follows the sample's name.
        """
        if not self.has_template:
            raise DataError('it is a chat, and the model has no chat template. Give a "prompt"')
        try:
            text = self.tokenizer.render(messages, add_generation_prompt=awaits_reply, **context)
        except Exception as cause:  # a template is a program, and may fail in any way
            raise DataError(f"the model's chat template refuses it: {cause}") from cause
        return self.encode(text)


def _valid(text: str) -> str:
    """Replace half of a surrogate pair, which JSON can hold and a tokenizer cannot."""
    return text.encode(errors="replace").decode()
