"""The choice for latency, on a clock of the tests' own that each kernel has a price on."""

import onnx
import pytest

import narrowgauge
from narrowgauge.measure import generation, timing
from narrowgauge.runtimes.onnxruntime import adapter
from tests.generative.support import SHORT

# Milliseconds for each weight: in a run, and for each of its tokens.
PRICES = {"float": (8, 1), "dynamic": (3, 0.3), "blocks": (1, 0.6)}


def _price(path, prices):
    graph = onnx.load(path, load_external_data=False).graph
    dims, total = {each.name: each.dims for each in graph.initializer}, [0, 0]
    for node in graph.node:
        kind = {"DynamicQuantizeMatMul": "dynamic", "MatMulNBits": "blocks"}.get(node.op_type)
        if kind or (node.op_type == "MatMul" and node.input[1] in dims):
            sizes = {each.name: each.i for each in node.attribute}
            rows, columns = (sizes["K"], sizes["N"]) if sizes else dims[node.input[1]]
            pairs = zip(total, prices[kind or "float"], strict=True)
            total = [so_far + rows * columns * each / 1e5 for so_far, each in pairs]
    return total


@pytest.fixture
def calibrate(exported, text, tmp_path, monkeypatch):
    load, run, now = adapter.OnnxRuntime.load, adapter.OnnxSession.run, [0.0]

    def ticking(session, inputs):
        now[0] += (session.price[0] + session.price[1] * inputs["input_ids"].size) / 1000
        return run(session, inputs)

    def with_prices(prices=PRICES, default_gain=None, **options):
        def priced(runtime, path, how):
            is_narrowed = how.default_precision and b"com.microsoft" not in path.read_bytes()
            session, gain = load(runtime, path, how), default_gain if is_narrowed else 1
            session.price = [each / gain for each in _price(path, prices)]
            return session

        monkeypatch.setattr(adapter.OnnxRuntime, "load", priced)
        if default_gain:
            monkeypatch.setattr(adapter.OnnxRuntime, "default_precision", lambda *_: "bfloat16")
        usual = {"threshold": 100, "isolate": False, "timing_iterations": 8, "progress": False}
        options = SHORT | usual | options
        return narrowgauge.calibrate(exported("llama"), text, output=tmp_path / "out", **options)

    monkeypatch.setattr(adapter.OnnxSession, "run", ticking)
    for module in (timing, generation):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    return with_prices


def body(result):
    return {each.precision for each in result.layers if "/layers." in each.name}


def test_a_long_reply_gets_blocks_and_a_long_prompt_the_dynamic_kernel(calibrate):
    chatty = calibrate(prompt_length=8, reply_length=16)
    assert body(chatty) == {"int4-blocks"}
    assert chatty.generation.tokens_per_second > 4 * chatty.generation.float_tokens_per_second
    reading = calibrate(prompt_length=100, reply_length=2)
    assert body(reading) <= {"int8-dynamic", "int8-per-token"}
    assert reading.generation.first_token_ms < 0.5 * reading.generation.float_first_token_ms


def test_a_little_speed_is_given_up_for_a_first_token_no_later_than_floats(calibrate):
    result = calibrate(PRICES | {"blocks": (1, 1.3)}, prompt_length=60, reply_length=60)
    assert result.generation.first_token_ms < 0.9 * result.generation.float_first_token_ms


def test_a_batch_gets_no_scale_that_spans_it(calibrate):
    result = calibrate(prompt_length=100, reply_length=2, batch_size=4)
    assert body(result) == {"int8-per-token"}
    assert "batches of any size" in result.holds_for


def test_float_is_kept_where_no_kernel_is_faster(calibrate, tmp_path):
    assert calibrate(dict.fromkeys(PRICES, (9, 1.1)) | {"float": (8, 1)}).verdict == "keep-float"
    assert list(tmp_path.iterdir()) == []


def test_the_runtimes_default_precision_must_be_beaten_too(calibrate):
    result = calibrate(default_gain=10)
    assert result.verdict == "keep-float"
    assert "default precision" in result.summary
