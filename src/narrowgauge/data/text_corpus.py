"""Turns running text, prompts and chats into a language model's passages."""

import json
import logging
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

from narrowgauge.data.chat import ChatTokenizer
from narrowgauge.data.corpus import Corpus
from narrowgauge.data.dataset import Skipped
from narrowgauge.data.decoding import Decoding
from narrowgauge.data.limits import MOST_CHARACTERS
from narrowgauge.data.passages import Passage
from narrowgauge.data.text_records import field_name, read_records
from narrowgauge.data.tokenizer import Message
from narrowgauge.errors import DataError

_CHATS, _PROMPTS = (
    ("messages", "conversations", "conversation"),
    ("prompt", "instruction", "question"),
)
_REPLIES = ("completion", "response", "reply", "output", "answer")
_CONTEXTS = ("input", "context")
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_TOKENIZED_AT_ONCE = 2**17
_MOST_TEXT = 2**23
"""The most characters of running text that are used. Of more, a random sample is taken."""
_SHORTEST_STRETCH, _STRETCH_PER_TOKEN = 2**13, 32
"""The characters in each unit of that sample: few, so that many are drawn, but several windows."""
_MANY_DOCUMENTS = 100
"""With this many documents, each one's windows count as one piece of evidence."""


class _Span(NamedTuple):
    """A range of one document's characters."""

    document: int
    start: int
    end: int


@dataclass(frozen=True)
class TextReader:
    """Reads a language model's data, and tokenizes it into passages."""

    tokenizer: ChatTokenizer
    decoding: Decoding
    window: int
    column: str | None = None
    """The `field_name` of a record's prompt, where it is none of the usual ones."""

    def read(self, data: Path | Iterable[Any]) -> Corpus:
        """Read a file, a folder of files, or texts and records from Python."""
        if isinstance(data, Path):
            fields = {"text", *_CHATS, *_PROMPTS, *_REPLIES, *filter(None, [self.column])}
            records = list(read_records(data, fields))
        else:
            records = [(f"sample {number}", item) for number, item in enumerate(data, 1)]
        corpus, documents = Corpus([], "windows"), []
        for name, written in records:
            record = _with_plain_names(written)
            try:
                if (text := self._document(record)) is None:
                    corpus.passages.append(self._exchange(name, record))
                    corpus.kind = "prompts"
                elif text.strip():  # an export by lines, as WikiText's, has many blank records
                    documents.append((name, text))
            except DataError as error:
                corpus.skipped.append(Skipped(name, str(error)))
        corpus.passages += self._windows(documents)
        return corpus

    def _document(self, record: Any) -> str | None:
        """Return a record's running text, if it is a bare string or has only a `text`."""
        if isinstance(record, Mapping) and (self.column or "text") == "text":
            has_more = not self.column and any(map(record.get, (*_CHATS, *_PROMPTS)))
            record = None if has_more else record.get("text")
        return record if isinstance(record, str) else None

    def _windows(self, documents: Sequence[tuple[str, str]]) -> Iterator[Passage]:
        """Cut the documents into windows of tokens that fit the model."""
        before, after = self.tokenizer.frame
        after = after if self.decoding.start else ()
        room = max(2, self.window - len(before) - len(after))
        texts = [text for _, text in documents]
        spans = _sampled_spans(texts, max(_SHORTEST_STRETCH, _STRETCH_PER_TOKEN * room))
        are_many = len({span.document for span in spans}) >= _MANY_DOCUMENTS
        counts = Counter[int]()
        for span in spans:
            name, text = documents[span.document]
            tokens = self._tokens(text[span.start : span.end])
            # A short remainder is too little to judge by, unless it is all there is.
            for start in range(0, max(len(tokens) - room // 2, len(tokens) > 1), room):
                window = (*before, *tokens[start : start + room], *after)
                counts[span.document] += 1
                own = f"{name}, window {counts[span.document]}"
                document = name if are_many else own
                passage = Passage(own, window[:1], window[1:], document=document, is_window=True)
                if self.decoding.start:
                    passage = replace(
                        passage, prompt=self.decoding.start, reply=None, source=window
                    )
                yield passage

    def _tokens(self, text: str) -> list[int]:
        pieces = (text[start:end] for start, end in _stretches(text, _TOKENIZED_AT_ONCE))
        return list(chain.from_iterable(map(self.tokenizer.encode, pieces)))

    def _exchange(self, name: str, record: Any) -> Passage:
        """Make a passage of a prompt or a chat, with its answer if it has one."""
        asked, answer = self._turns(record)
        said = [asked] if isinstance(asked, str) else [turn["content"] for turn in asked]
        if sum(map(len, said)) > MOST_CHARACTERS:
            raise DataError(f"its prompt has over {MOST_CHARACTERS:,} characters; shorten it")
        answer = answer and answer[:MOST_CHARACTERS]  # only a window of it is scored
        tokenizer, reply = self.tokenizer, None
        if isinstance(asked, str):
            prompt = tokenizer.encode(asked, special=True)
            after = tokenizer.frame[1] if self.decoding.start else ()
            reply = (*tokenizer.encode_reply(answer), *after) if answer else None
        else:
            context = _template_context(record)
            prompt = tokenizer.chat(asked, True, context)
            if answer:
                answered = [*asked, {"role": "assistant", "content": answer}]
                whole = tokenizer.chat(answered, False, context)
                same = sum(takewhile(bool, map(eq, prompt, whole)))
                prompt, reply = whole[:same], whole[same:]
        if not 0 < len(prompt) < self.decoding.positions:
            most = self.decoding.positions - 1
            raise DataError(f"its prompt has {len(prompt):,} tokens, not from 1 to {most:,}")
        passage = Passage(name, prompt, None, document=name)
        if self.decoding.start:
            passage = replace(passage, prompt=self.decoding.start, source=prompt)
        room = min(self.window, self.decoding.positions - len(passage.prompt))
        return replace(passage, reply=reply[:room] if reply else None)

    def _turns(self, record: Any) -> tuple[str | list[Message], str | None]:
        """Return what a record asks, as text or as a chat, and any answer that it gives."""
        fields = record if isinstance(record, Mapping) else {"messages": record}
        keys = [self.column] if self.column else [*_CHATS, *_PROMPTS]
        asked = next((fields[key] for key in keys if fields.get(key)), None)
        answers = (_reply_text(fields.get(key)) for key in _REPLIES if key != self.column)
        answer = next(filter(None, answers), None)
        system = [str(fields["system"])] if fields.get("system") else []
        if isinstance(asked, str):
            context = (fields.get(key) for key in _CONTEXTS if key != self.column)
            asked = "\n\n".join(
                [asked, *(part for part in context if part and isinstance(part, str))]
            )
            if not self.tokenizer.has_template:
                return "\n\n".join([*system, asked]), answer
            asked = [{"role": "user", "content": asked}]
        if not isinstance(asked, list):
            wanted = repr(self.column) if self.column else '"prompt", "messages" or "text"'
            raise DataError(f"it has no {wanted}. Name the prompt's field with --text-column")
        messages = list(
            map(_message, [*({"role": "system", "content": text} for text in system), *asked])
        )
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            return messages[:-1], messages[-1]["content"]
        return messages, answer


def _with_plain_names(record: Any) -> Any:
    if not isinstance(record, Mapping):
        return record
    return {field_name(name): value for name, value in record.items()}


def _template_context(record: Any) -> dict[str, Any]:
    """Return a chat's `tools` and `documents`, which a data set may hold as JSON text."""
    fields = record if isinstance(record, Mapping) else {}
    given = {key: fields[key] for key in ("tools", "documents") if fields.get(key)}
    try:
        return {
            k: json.loads(value) if isinstance(value, str) else value for k, value in given.items()
        }
    except ValueError as cause:
        raise DataError("its tools or documents are not JSON") from cause


def _reply_text(value: Any) -> str | None:
    """Return a reply that is given as text, a number, messages, or a list of accepted answers."""
    if isinstance(value, list) and value:
        if isinstance(value[0], Mapping):
            return "".join(_message(turn)["content"] for turn in value)
        value = value[0]
    return str(value) if isinstance(value, str | int | float) else None


def _message(turn: Any) -> Message:
    """Read a message in OpenAI's form or in ShareGPT's."""
    turn = _with_plain_names(turn)
    if isinstance(turn, Mapping) and {"from", "value"} <= turn.keys():
        turn = {"role": turn["from"], "content": turn["value"]}
    if not isinstance(turn, Mapping) or not {"role", "content"} <= turn.keys():
        raise DataError('a message lacks its "role" or "content"')
    content = "" if turn["content"] is None else turn["content"]  # a call of a tool has none
    content = str(content) if isinstance(content, int | float) else content
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise DataError("a message holds something other than text")
    speaker = field_name(turn["role"])
    return {**turn, "role": _SPEAKERS.get(speaker, speaker), "content": "".join(texts)}


def _sampled_spans(texts: Sequence[str], stretch_length: int) -> list[_Span]:
    """Return the texts whole or, if they are too long, a random sample of their stretches.

    The seed is fixed, so that every command sees the same sample. Stretches are merged only where
    they were neighbours, so a window never holds text that did not follow on.
    """
    total = sum(map(len, texts))
    if total <= _MOST_TEXT:
        return [_Span(document, 0, len(text)) for document, text in enumerate(texts)]
    logging.getLogger(__name__).warning(
        "The text is long, so a random %.3g%% of it is used.", 100 * _MOST_TEXT / total
    )
    stretches = [
        _Span(document, start, end)
        for document, text in enumerate(texts)
        for start, end in _stretches(text, stretch_length)
    ]
    random.Random(0).shuffle(stretches)
    totals = list(accumulate(stretch.end - stretch.start for stretch in stretches))
    spans: list[_Span] = []
    for stretch in sorted(stretches[: bisect_right(totals, _MOST_TEXT)]):
        if spans and (spans[-1].document, spans[-1].end) == (stretch.document, stretch.start):
            spans[-1] = spans[-1]._replace(end=stretch.end)
        else:
            spans.append(stretch)
    return spans


def _stretches(text: str, length: int) -> Iterator[tuple[int, int]]:
    """Yield ranges of about this length, cut before a space, where most tokenizers cut too."""
    start = 0
    while start < len(text):
        end = min(start + length, len(text))
        near = range(end, min(end + 200, len(text)))
        end = next(
            (
                position
                for position in near
                if text[position] == " " and text[position - 1].isalnum()
            ),
            end,
        )
        yield start, end
        start = end
