"""On a CPU with bf16, users get that for free. A clock of the tests' own stands in for one."""

import pytest
from rich.console import Console

from narrowgauge.measure import timing
from narrowgauge.report.calibration_text import show_calibration
from tests.openvino import support
from tests.openvino.support import quantize, save, sentences
from tests.runtimes.test_state import running_sum_in_ir
from tests.support import needs

F32_MS, INT8_MS = 12, 6


@pytest.fixture
def calibrate(tmp_path, monkeypatch):
    """Calibrates where the runtime's default is bf16 and takes this many milliseconds."""
    adapter = needs.module("narrowgauge.runtimes.openvino.adapter")
    model = save(tmp_path / "m.onnx", support.ENCODER, support.ENCODER_WEIGHTS)
    load, run, now = adapter.OpenVino.load, adapter.OpenVinoSession.step, [0.0]

    def ticking(session, inputs):
        now[0] += getattr(session, "milliseconds", 0) / 1000
        return run(session, inputs)

    def with_default(default_ms, alter=lambda session, path, how: None, **options):
        def priced(runtime, path, how):
            session = load(runtime, path, how)
            in_float = default_ms if how.default_precision else F32_MS
            session.milliseconds = in_float if path == model else INT8_MS
            alter(session, path, how)
            return session

        monkeypatch.setattr(adapter.OpenVino, "load", priced)
        precision = "bfloat16" if default_ms else "float32"
        monkeypatch.setattr(adapter.OpenVino, "default_precision", lambda *_: precision)
        return quantize(model, sentences(120), search=True, isolate=False, threshold=5, **options)

    monkeypatch.setattr(adapter.OpenVinoSession, "step", ticking)
    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    return with_default


def test_the_speed_up_is_against_f32_with_the_default_beside_it(calibrate):
    result = calibrate(8)
    assert result.output.exists()
    assert result.speedup == pytest.approx(F32_MS / INT8_MS)
    assert result.default_precision_latency_ms == pytest.approx(8)
    console = Console(width=200)
    with console.capture() as shown:
        console.print(show_calibration(result, verbose=True))
    assert "default precision: 8 ms" in shown.get()


@pytest.mark.parametrize("default_ms", [5, INT8_MS])
def test_int8_that_only_beats_f32_is_not_chosen(calibrate, tmp_path, default_ms):
    result = calibrate(default_ms)
    assert result.verdict == "keep-float"
    assert "not clearly faster than the runtime's default precision" in result.summary
    assert not (tmp_path / "quantized.xml").exists()


@pytest.mark.parametrize("broken_at_default", [True, False])
def test_a_model_must_hold_at_the_default_and_in_f32(calibrate, tmp_path, broken_at_default):
    def breaking(session, path, how):
        is_candidate = len(path.parent.name) == 64  # its folder is named by its plan's digest
        if is_candidate and how.default_precision == broken_at_default:
            run = session.run
            session.run = lambda inputs: {name: -value for name, value in run(inputs).items()}

    assert calibrate(8, alter=breaking).verdict == "keep-float"
    assert not (tmp_path / "quantized.xml").exists()


def test_for_size_it_need_not_beat_the_default(calibrate):
    result = calibrate(5, objective="size")
    assert result.output.exists()
    assert result.default_precision_latency_ms == pytest.approx(5)


def test_where_the_default_is_f32_there_is_nothing_to_show(calibrate):
    result = calibrate(None)
    assert result.speedup == pytest.approx(F32_MS / INT8_MS)
    assert result.default_precision_latency_ms is None


def test_f32_is_asked_for_unless_the_default_is_wanted(tmp_path, monkeypatch):
    adapter = needs.module("narrowgauge.runtimes.openvino.adapter")
    core, asked = adapter.core_with((), ()), []
    compile_model = core.compile_model

    def recording(model, device, properties):
        asked.append(properties.get("INFERENCE_PRECISION_HINT"))
        return compile_model(model, device, properties)

    monkeypatch.setattr(core, "compile_model", recording)
    model = save(tmp_path / "m.onnx", support.RESIDUAL, support.RESIDUAL_WEIGHTS)
    for default in (False, True):
        adapter.OpenVino().load(model, adapter.LoadOptions(default_precision=default))
    assert asked == ["f32", None]


def test_a_stateful_model_gets_copies_of_its_inputs_at_the_default(tmp_path):
    """With shared inputs, OpenVINO 2026.5 gives NaN for Whisper's decoder in bf16."""
    adapter = needs.module("narrowgauge.runtimes.openvino.adapter")
    model = running_sum_in_ir(tmp_path)
    loads = (adapter.LoadOptions(default_precision=default) for default in (False, True))
    assert [adapter.OpenVino().load(model, how)._share for how in loads] == [True, False]
