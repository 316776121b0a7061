"""What real generation showed of a model beside its float original."""

from narrowgauge.document import Record
from narrowgauge.report import quantities as q
from narrowgauge.report.pages.page import Cell, Table, Tile

_LONGEST = 160


class Reply(Record):
    """Greedy, from both models."""

    prompt: str
    """Its text, or a clip's name."""
    float_text: str
    text: str


class Generation(Record):
    prompt_length: int
    reply_length: int
    """In tokens, of the request that was timed."""
    first_token_ms: float
    float_first_token_ms: float
    tokens_per_second: float | None
    """After the first."""
    float_tokens_per_second: float | None

    cache_kl: float | None = None
    """The KL divergence of tokens that are run one by one through the cache, in nats each."""
    long_kl: float | None = None
    long_length: int | None = None
    """The same over texts of this many tokens, which is more than any sample has."""
    batch_kl: float | None = None
    """The same in a padded batch."""
    replies: tuple[Reply, ...] = ()
    """They hold the user's samples, so there are none without --samples."""


def generation_rows(found: Generation | None) -> dict[str, list[str]]:
    """For the terminal."""
    if found is None:
        return {}
    first = f"{q.number(found.float_first_token_ms)} ms → {q.number(found.first_token_ms)} ms"
    rate = f"{q.number(found.float_tokens_per_second)} → {q.number(found.tokens_per_second)}"
    return {
        "Request": [request_text(found)],
        "First token": [first],
        "Tokens a second": [rate] if found.tokens_per_second else [],
        "Generation": checks_text(found),
        "Replies": [line for reply in found.replies for line in _reply_lines(reply)],
    }


def _reply_lines(reply: Reply) -> list[str]:
    asked, before, after = (
        " ".join(e.split()) for e in (reply.prompt, reply.float_text, reply.text)
    )
    own = "the same" if after == before else after[:_LONGEST]
    return [asked[-_LONGEST:], f"  float: {before[:_LONGEST]}", f"  this:  {own}"]


def request_text(found: Generation) -> str:
    """What the latency is of."""
    return f"a prompt of {found.prompt_length:,} tokens and a reply of {found.reply_length:,}"


def checks_text(found: Generation) -> list[str]:
    """A line for each check that was made."""
    places = {
        "through the cache": found.cache_kl,
        f"over {found.long_length} tokens": found.long_kl,
        "in a padded batch": found.batch_kl,
    }
    return [f"kl {q.score(kl)} {where}" for where, kl in places.items() if kl is not None]


def generation_setting(found: Generation | None) -> dict[str, str]:
    """For the end of a page."""
    rows = generation_rows(found)
    return {name: "; ".join(rows[name]) for name in ("Request", "Generation") if rows.get(name)}


def generation_tiles(found: Generation | None) -> list[Tile]:
    """The two speeds that a user feels."""
    if found is None:
        return []
    times = (f"{q.number(ms)} ms" for ms in (found.first_token_ms, found.float_first_token_ms))
    rates = map(q.number, (found.tokens_per_second, found.float_tokens_per_second))
    rows = {"First token": times, "Tokens a second": rates}
    return [Tile(label, own, f"float: {before}") for label, (own, before) in rows.items()]


def replies_tables(found: Generation | None, shows_samples: bool) -> list[Table]:
    """One, or none."""
    replies = found.replies if found and shows_samples else ()
    rows = [[*map(Cell, (reply.prompt, reply.float_text, reply.text))] for reply in replies]
    return [Table("Replies", ("Input", "Float", "This model"), rows, text_columns=3)] * bool(rows)
