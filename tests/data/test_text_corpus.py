"""A language model's data: how it may be saved, how long it may be, and what is used of it."""

import json
import weakref
from collections import Counter

import numpy as np
import onnx
import onnx.parser
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import narrowgauge
from narrowgauge import OptionError
from narrowgauge.data import text_corpus
from narrowgauge.data.decoding import Decoding
from narrowgauge.data.passages import Passage
from narrowgauge.measure import divergence
from narrowgauge.measure.generation import DECODER, Generator
from tests.data.support import port
from tests.support.opening import checkpoint_of

WORDS = 1000
RECORDS = [{"prompt": "1 2 3", "completion": "4 5"}, {"prompt": "6 7", "completion": "8"}]
CHAT = [{"role": "user", "content": "1 2"}, {"role": "assistant", "content": "3"}]


def save_folder(folder, **config):
    """The word for each token is its number, and the config may claim any size."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 17]>
        g (int64[b, t] input_ids) => (float[b, t, {WORDS}] logits) {{
            rows = Gather(table, input_ids)
            logits = MatMul(rows, head)
        }}"""
    )
    for name, shape in (("table", (WORDS, 4)), ("head", (4, WORDS))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "f"), name))
    onnx.save(model, folder / "model.onnx")
    usual = {"architectures": ["LlamaForCausalLM"], "vocab_size": WORDS}
    (folder / "config.json").write_text(json.dumps(usual | config))
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(WORDS)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def folder(tmp_path):
    return save_folder(tmp_path)


def read(folder, data, **options):
    return checkpoint_of(folder, **options).read(data)


def exchanges(folder, data, **options):
    return [(passage.prompt, passage.reply) for passage in read(folder, data, **options).passages]


def lines(records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", lines(RECORDS)),
        ("a.json", lines(RECORDS)),
        ("a.jsonl.txt", lines(RECORDS)),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.jsonl", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": RECORDS}, indent=2)),
        ("a.json", json.dumps({"prompt": ["1 2 3", "6 7"], "completion": ["4 5", "8"]})),
        ("a.jsonl", lines(RECORDS).replace("completion", "Completion ")),
        ("a.jsonl", lines(RECORDS).replace('"8"', "8")),
        ("a.jsonl", lines(RECORDS).replace('"8"', '["8", "9"]')),
        ("a.jsonl", lines(RECORDS).replace('"completion"', '"response": "", "output"')),
    ],
)
def test_prompts_as_people_save_them(folder, name, text):
    (folder / name).write_text(text)
    assert exchanges(folder, folder / name) == [((1, 2, 3), (4, 5)), ((6, 7), (8,))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json.dumps(CHAT)),
        ("a.json", json.dumps([CHAT], indent=2)),
        ("a.json", json.dumps({"messages": CHAT}, indent=2)),
        ("a.jsonl", json.dumps({"messages": CHAT}).title()),
        ("a.jsonl", json.dumps({"messages": CHAT}).replace("assistant", "assistant.")),
    ],
)
def test_a_chat_as_people_save_it(folder, name, text):
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.content }} {% endfor %}"
    )
    (folder / name).write_text(text)
    assert exchanges(folder, folder / name) == [((1, 2), (3,))]


def test_prose_that_starts_like_json_is_running_text(folder):
    (folder / "a.txt").write_text('{"colour": 1}\n1 2 3')
    assert read(folder, folder / "a.txt").kind == "windows"


def test_a_named_column_is_not_its_own_reply(folder):
    assert exchanges(folder, [{"Output": "1 2"}], text_column="Output") == [((1, 2), None)]


@pytest.mark.parametrize(
    ("config", "longest"),
    [
        ({"vocab_size": 151_936, "num_attention_heads": 14}, 3532),
        ({"vocab_size": 32_000, "num_attention_heads": 32}, 4095),
        ({"max_position_embeddings": 512}, 511),
    ],
)
def test_a_prompt_that_is_too_long_is_skipped_by_name(tmp_path, config, longest):
    folder = save_folder(tmp_path, **{"max_position_embeddings": 2**17, **config})
    corpus = read(folder, [{"prompt": "1 " * count} for count in (longest, longest + 1)])
    assert [passage.name for passage in corpus.passages] == ["sample 1"]
    (skipped,) = corpus.skipped
    assert skipped.name == "sample 2"
    assert f"{longest:,}" in skipped.reason


def test_a_huge_prompt_is_skipped_without_being_tokenized(folder):
    (skipped,) = read(folder, [*RECORDS, {"prompt": "1 " * 600_000}]).skipped
    assert "1,000,000 characters" in skipped.reason


@pytest.mark.parametrize("option", ["max_length", "prompt_length", "reply_length"])
def test_a_length_that_would_exhaust_the_memory_is_refused(tmp_path, option):
    folder = save_folder(tmp_path, vocab_size=250_000, max_position_embeddings=32768)
    with pytest.raises(OptionError, match=r"is 6,000, but over 2,147 tokens .* Give at most"):
        narrowgauge.benchmark(folder, data=["1 2 3"], **{option: 6000})


@pytest.mark.parametrize("period", [2, 3, 4])
def test_a_long_corpus_is_sampled_without_a_period(folder, monkeypatch, period):
    documents = [f"{1 + number % period} " * 8 for number in range(1200)]
    monkeypatch.setattr(text_corpus, "_MOST_TEXT", sum(map(len, documents)) // period)
    passages = read(folder, documents).passages
    languages = Counter(passage.prompt for passage in passages)
    assert len(passages) == len({passage.document for passage in passages}) == 1200 // period
    assert min(languages.values()) > 0.7 * len(passages) / period
    assert len(languages) == period
    assert read(folder, documents).passages == passages


def test_a_window_holds_only_text_that_followed_on(folder, monkeypatch):
    text = " ".join(str(number % 997) for number in range(100_000))
    monkeypatch.setattr(text_corpus, "_MOST_TEXT", len(text) // 3)
    passages = read(folder, [text], max_length=64).passages
    assert len({passage.name for passage in passages}) == len(passages) > 400
    for passage in passages:
        assert set(np.diff(passage.text) % 997) == {1}


def test_stepping_without_a_kv_cache_keeps_no_earlier_logits():
    """Each step of such a model gives the logits of the whole sequence."""
    given, most_alive = [], 0

    class Session:
        inputs = (port(1, None, name="input_ids", dtype="int64"),)

        def run(self, inputs):
            nonlocal most_alive
            logits = np.zeros((*inputs["input_ids"].shape, WORDS), np.float32)
            given.append(weakref.ref(logits))
            most_alive = max(most_alive, sum(earlier() is not None for earlier in given))
            return {"logits": logits}

    pair = [Generator({DECODER: Session()}, Decoding()) for _ in range(2)]
    passage = Passage("a", (1,), tuple(range(40)))
    at_once, stepped = divergence.through_cache(pair, passage, 16)
    divergence.paired(pair, [passage] * 3)
    assert (at_once.tokens, stepped.tokens) == (24, 16)
    assert most_alive == 2
