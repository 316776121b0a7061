"""Loads a generative model's tokenizer, with its chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from narrowgauge.data.generation_config import read_settings
from narrowgauge.data.passages import Tokens
from narrowgauge.data.text_files import read_json, read_text
from narrowgauge.data.tokenizing import tokenizer_from
from narrowgauge.errors import DataError

Message = Mapping[str, Any]

_ANY_DAY = datetime(2025, 1, 1)
"""The date that templates are given, so that a sample is the same tomorrow."""


class ChatTokenizer:
    """The tokenizer and chat template in a model's folder."""

    def __init__(self, file: Path, folder: Path) -> None:
        if not file.is_file():
            raise DataError(
                f"{file} is missing. Save the model's tokenizer there with transformers' "
                "`save_pretrained`, or name a tokenizer.json with --tokenizer."
            )
        self._folder, settings = folder, read_json(file)
        try:
            self._tokenizer = tokenizer_from(settings, None)
        except Exception as cause:  # the library has no error class of its own
            raise DataError(
                f"{file} is not a tokenizer.json ({cause}). Name the one saved with the model."
            ) from cause

    def encode(self, text: str, special: bool = False) -> Tokens:
        """Tokenize a text. `special` adds the tokens with which the model's texts begin and end."""
        text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        return tuple(self._tokenizer.encode_batch([text], add_special_tokens=special)[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    @cached_property
    def frame(self) -> tuple[Tokens, Tokens]:
        """Return the special tokens that go before a text, and those that go after it."""
        bare, framed = self.encode("a"), self.encode("a", special=True)
        position = framed.index(bare[0]) if bare else len(framed)
        return framed[:position], framed[position + len(bare) :]

    @property
    def conventions(self) -> tuple[object, ...]:
        """Return what two copies of a tokenizer must share, however each was saved."""
        return self._tokenizer.get_vocab(), self.frame, self._template_text.strip()

    @property
    def has_template(self) -> bool:
        return bool(self._template_text)

    def chat(self, messages: Sequence[Message], awaits_reply: bool) -> Tokens:
        """Tokenize a chat through the template. A DataError's text follows the sample's name."""
        if not self.has_template:
            raise DataError('it is a chat, and the model has no chat template. Give a "prompt"')
        marks = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._settings.items()
            if key.endswith("_token")
        }
        try:
            text = self._template.render(
                messages=messages, add_generation_prompt=awaits_reply, **marks
            )
        except Exception as cause:  # a template is a program, and may fail in any way
            raise DataError(f"the model's chat template refuses it: {cause}") from cause
        return self.encode(text)

    @cached_property
    def _settings(self) -> Mapping[str, Any]:
        files = ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json")
        return {k: v for name in files for k, v in read_settings(self._folder / name).items()}

    @cached_property
    def _template_text(self) -> str:
        """Read the template from its own file, or else from the tokenizer's config."""
        if (file := self._folder / "chat_template.jinja").is_file():
            return read_text(file)
        template = self._settings.get("chat_template", "")
        if isinstance(template, list):
            template = next(
                (named.get("template") for named in template if named.get("name") == "default"), ""
            )
        return str(template)

    @cached_property
    def _template(self) -> Any:
        """Compile the template as transformers does, in a sandbox, as it comes with the model."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.globals.update(raise_exception=_refuse, strftime_now=_ANY_DAY.strftime)
        jinja.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False, **how})
        # These tags only mark the assistant's tokens, for training.
        text = re.sub(r"(?<=\{%)(-?\s*)generation\b", r"\1if true", self._template_text)
        return jinja.from_string(re.sub(r"(?<=\{%)(-?\s*)endgeneration\b", r"\1endif", text))


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
