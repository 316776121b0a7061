"""Describes how a generative model behaved in real generation, beside its float original."""

from narrowgauge.document import Record
from narrowgauge.report import quantities as q
from narrowgauge.report.pages.page import Cell, Table, Tile

_LONGEST = 160


class Reply(Record):
    """The greedy replies of both models to one prompt."""

    prompt: str
    """The prompt's text, or a clip's name."""
    float_text: str
    text: str


class Generation(Record):
    """The speeds and checks of a generative model."""

    prompt_length: int
    reply_length: int
    """The number of tokens that the timed request generates."""
    first_token_ms: float
    float_first_token_ms: float
    tokens_per_second: float | None
    """The decoding rate after the first token."""
    float_tokens_per_second: float | None

    cache_kl: float | None = None
    """The KL divergence in nats per token, when tokens run one by one through the KV cache."""
    long_kl: float | None = None
    long_length: int | None = None
    """The number of tokens in the texts of `long_kl`, which is more than any sample has."""
    batch_kl: float | None = None
    """The KL divergence in nats per token, in a padded batch."""
    replies: tuple[Reply, ...] = ()
    """They hold the user's samples, so there are none without --samples."""


def generation_rows(generation: Generation | None) -> dict[str, list[str]]:
    """Build the terminal's rows about generation."""
    if generation is None:
        return {}
    first = (
        f"{q.number(generation.float_first_token_ms)} ms → {q.number(generation.first_token_ms)} ms"
    )
    rate = (
        f"{q.number(generation.float_tokens_per_second)} → {q.number(generation.tokens_per_second)}"
    )
    return {
        "Request": [request_text(generation)],
        "First token": [first],
        "Tokens a second": [rate] if generation.tokens_per_second else [],
        "Generation": checks_text(generation),
        "Replies": [line for reply in generation.replies for line in _reply_lines(reply)],
    }


def _reply_lines(reply: Reply) -> list[str]:
    """Show a prompt and both replies, each cut to one line."""
    asked, before, after = (
        " ".join(text.split()) for text in (reply.prompt, reply.float_text, reply.text)
    )
    own = "the same" if after == before else after[:_LONGEST]
    return [asked[-_LONGEST:], f"  float: {before[:_LONGEST]}", f"  this:  {own}"]


def request_text(generation: Generation) -> str:
    """Describe the request that was timed."""
    prompt, reply = generation.prompt_length, generation.reply_length
    return f"a prompt of {prompt:,} tokens and a reply of {reply:,}"


def checks_text(generation: Generation) -> list[str]:
    """Describe each check that was made, in a line."""
    places = {
        "through the cache": generation.cache_kl,
        f"over {generation.long_length} tokens": generation.long_kl,
        "in a padded batch": generation.batch_kl,
    }
    return [f"kl {q.score(kl)} {where}" for where, kl in places.items() if kl is not None]


def generation_setting(generation: Generation | None) -> dict[str, str]:
    """Describe the request and the checks for the end of a page."""
    rows = generation_rows(generation)
    return {name: "; ".join(rows[name]) for name in ("Request", "Generation") if rows.get(name)}


def generation_tiles(generation: Generation | None) -> list[Tile]:
    """Build the page's tiles for the time to the first token and the decoding rate."""
    if generation is None:
        return []
    times = (
        f"{q.number(ms)} ms" for ms in (generation.first_token_ms, generation.float_first_token_ms)
    )
    rates = map(q.number, (generation.tokens_per_second, generation.float_tokens_per_second))
    rows = {"First token": times, "Tokens a second": rates}
    return [Tile(label, own, f"float: {before}") for label, (own, before) in rows.items()]


def replies_tables(generation: Generation | None, shows_samples: bool) -> list[Table]:
    """Build the table of replies, if there are any and samples may be shown."""
    replies = generation.replies if generation and shows_samples else ()
    rows = [[*map(Cell, (reply.prompt, reply.float_text, reply.text))] for reply in replies]
    return (
        [Table("Replies", ("Input", "Float", "This model"), rows, text_columns=3)] if rows else []
    )
