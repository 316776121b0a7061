"""Loads a model's tokenizer: through transformers, unless it is a bare tokenizer.json."""

import threading
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from narrowgauge.data import pretrained
from narrowgauge.data.generation_config import read_settings
from narrowgauge.data.text_files import read_text
from narrowgauge.errors import DataError
from narrowgauge.scratch import scratch_folder

Message = Mapping[str, Any]

_FILE = "tokenizer.json"
_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
_ADVICE = "Save the model's tokenizer.json with `save_pretrained`, or name one with --tokenizer."
_ANY_DAY = datetime(2025, 1, 1)
"""The date that chat templates are given, so that a sample is the same tomorrow."""


class Encoding(NamedTuple):
    """The tokens of a text or a pair, without padding."""

    ids: Sequence[int]
    types: Sequence[int]
    spans: Sequence[tuple[int, int] | None] | None
    """Where each token lies in the last text, if the tokenizer can tell. Others have None."""


class Padding(NamedTuple):
    """How a tokenizer fills a sequence up."""

    id: int
    type: int
    is_left: bool


class Tokenizer(Protocol):
    """What a model needs of its tokenizer."""

    @property
    def padding(self) -> Padding: ...

    @property
    def vocabulary(self) -> Mapping[str, int]: ...

    @property
    def template(self) -> object:
        """Return the chat template, or something false if there is none."""

    def encode(self, texts: Sequence[str], special: bool, length: int | None = None) -> Encoding:
        """Tokenize a text or a pair, cut to `length`. `special` adds the tokens around them."""

    def encode_reply(self, text: str) -> Sequence[int]:
        """Tokenize what a decoder is to write, which may have a vocabulary of its own."""

    def decode(self, tokens: Sequence[int]) -> str: ...

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """Write a chat as the text that the model reads."""


def load_tokenizer(place: Path, settings_folder: Path | None = None) -> Tokenizer:
    """Load a folder's tokenizer, or a tokenizer.json with whatever was saved beside it.

    `settings_folder` has the chat template and the settings for a file that lies elsewhere.
    """
    folder, file = (place, place / _FILE) if place.is_dir() else (place.parent, place)
    homes = [folder if file.name == _FILE else None, settings_folder]
    home = next((h for h in homes if h and any((h / name).is_file() for name in _SETTINGS)), None)
    with pretrained.following(place, _ADVICE):
        if home is not None:
            return _Pretrained(home, file)
        if not file.is_file():
            raise DataError(f"{file} is missing. {_ADVICE}")
        return _Bare(file)


def _backend_of(file: Path) -> Any:
    from tokenizers import Tokenizer as Backend

    return Backend.from_str(read_text(file))


def _usual_pad_id(vocabulary: Mapping[str, int]) -> int:
    return next((vocabulary[token] for token in _PAD_TOKENS if token in vocabulary), 0)


def _with_spans(encoding: Any, texts: int) -> Encoding:
    """Convert an encoding of the tokenizers library."""
    places = zip(encoding.sequence_ids, encoding.offsets, strict=True)
    spans = [span if text == texts - 1 else None for text, span in places]
    return Encoding(encoding.ids, encoding.type_ids, spans)


class _Bare:
    """A tokenizer.json alone, which needs only the tokenizers library."""

    template = None

    def __init__(self, file: Path) -> None:
        self._backend = _backend_of(file)
        saved = self._backend.padding
        self.padding = (
            Padding(saved["pad_id"], saved["pad_type_id"], saved["direction"] == "left")
            if saved
            else Padding(_usual_pad_id(self.vocabulary), 0, is_left=False)
        )
        self._backend.no_padding()
        self._backend.no_truncation()
        self._cutting: dict[int, Any] = {}

    @cached_property
    def vocabulary(self) -> Mapping[str, int]:
        return dict(self._backend.get_vocab())

    def encode(self, texts: Sequence[str], special: bool, length: int | None = None) -> Encoding:
        if length and length not in self._cutting:
            # A copy, since samples are read on several threads.
            cutting = self._backend.from_str(self._backend.to_str())
            cutting.enable_truncation(length)
            self._cutting[length] = cutting
        backend = self._cutting[length] if length else self._backend
        return _with_spans(backend.encode(*texts, add_special_tokens=special), len(texts))

    def encode_reply(self, text: str) -> Sequence[int]:
        return self.encode([text], special=False).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=True))

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        raise ValueError("there is no chat template")


class _Pretrained:
    """A tokenizer as transformers loads it from a folder."""

    def __init__(self, folder: Path, file: Path) -> None:
        transformers, own = pretrained.library(), read_settings(folder / _SETTINGS[0])
        is_named = own.get("tokenizer_class") or read_settings(folder / "config.json").get(
            "model_type"
        )
        options = {"local_files_only": True, "trust_remote_code": False}
        is_elsewhere = file != folder / _FILE
        # A class that comes with the model is never run, so its tokenizer.json stands for it.
        if file.is_file() and (is_elsewhere or "auto_map" in own or not is_named):
            with scratch_folder() as scratch:
                # Saving it again adds the keys that only transformers cannot do without.
                _backend_of(file).save(str(scratch / _FILE))
                for name in filter(lambda name: (folder / name).is_file(), _SETTINGS):
                    (scratch / name).write_text(read_text(folder / name), encoding="utf-8")
                tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(scratch, **options)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        self._tokenizer = tokenizer
        tokenizer.model_max_length = 2**62  # lengths are checked elsewhere, so it need not warn
        legacy = read_settings(folder / "chat_template.json").get("chat_template")
        self.template = tokenizer.chat_template = tokenizer.chat_template or legacy
        pad_id = tokenizer.pad_token_id
        self.padding = Padding(
            _usual_pad_id(self.vocabulary) if pad_id is None else pad_id,
            tokenizer.pad_token_type_id,
            tokenizer.padding_side == "left",
        )
        self._in_use = threading.Lock()  # each call sets the truncation of a shared backend

    @cached_property
    def vocabulary(self) -> Mapping[str, int]:
        return dict(self._tokenizer.get_vocab())

    def encode(self, texts: Sequence[str], special: bool, length: int | None = None) -> Encoding:
        with self._in_use:
            result = self._tokenizer(
                *texts,
                add_special_tokens=special,
                truncation=length is not None,
                max_length=length,
                return_token_type_ids=True,
            )
        spans = _with_spans(result.encodings[0], len(texts)).spans if result.encodings else None
        return Encoding(result["input_ids"], result["token_type_ids"], spans)

    def encode_reply(self, text: str) -> Sequence[int]:
        with self._in_use:
            return list(self._tokenizer(text_target=text, add_special_tokens=False)["input_ids"])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, strftime_now=_ANY_DAY.strftime, **variables
            )
        )
