"""A device's cache of models, and its word on what disturbed a timing."""

import subprocess
import sys

import numpy as np
import pytest

import narrowgauge
from narrowgauge import OptionError
from narrowgauge.execution.remote import worker
from narrowgauge.measure import disturbance
from tests.calibrate.support import kernel, normal
from tests.calibrate.test_search import transformer
from tests.remote.support import BOARD, calibrated
from tests.runtimes.models import onnx_network
from tests.support.device import bare_python, script
from tests.support.tiny_models import write_onnx

X, SIZE = normal(1, 512), 2**21


def product(folder, seed=0):
    text = "net (float[1, 512] x) => (float[1, 1024] y) { y = MatMul (x, w) }"
    return write_onnx(folder / f"{seed}.onnx", text, {"w": kernel(512, 1024, seed=seed)})


def bytes_sent(device, model, on=BOARD, seed=0):
    before = device.link.sent
    narrowgauge.run(model, X, saved := model.with_suffix(".npz"), on=on)
    np.testing.assert_allclose(np.load(saved)["y"], X @ kernel(512, 1024, seed=seed), atol=1e-4)
    return device.link.sent - before


def test_a_file_is_sent_once_whatever_its_name_and_again_if_it_is_damaged(device, tmp_path):
    model = product(tmp_path)
    assert bytes_sent(device, model) > SIZE
    assert bytes_sent(device, model.rename(tmp_path / "other.onnx")) < SIZE / 4
    for stored in device.cache.glob("*/*.onnx"):
        stored.write_bytes(stored.read_bytes()[: -SIZE // 2] + bytes(SIZE // 2))
    assert bytes_sent(device, tmp_path / "other.onnx") > SIZE


def test_a_file_goes_on_where_the_link_dropped(device, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_FILE_PIECE", 2**16)
    device.link.mend(cut_at=SIZE)
    assert bytes_sent(device, product(tmp_path)) < 1.5 * SIZE
    assert device.link.cuts == 1


def test_the_cache_keeps_to_its_limit_and_drops_what_was_used_longest_ago(
    device, tmp_path, monkeypatch
):
    monkeypatch.setenv("NARROWGAUGE_DEVICE_CACHE_LIMIT", "5M")
    for seed in (0, 1, 0, 2):
        bytes_sent(device, product(tmp_path, seed), seed=seed)
    assert sorted(each.name for each in device.cache.glob("*/*.onnx")) == ["0.onnx", "2.onnx"]


@pytest.mark.usefixtures("device")
def test_a_file_that_finds_no_room_costs_its_candidate_or_is_a_clear_error(tmp_path):
    model, ids = transformer(tmp_path)
    options = {"metric": "relative-error", "threshold": 60, "objective": "size", "run_dir": False}
    sizes = sorted(e.size for e in calibrated(model, ids, None, **options).attempts if e.size)
    narrowgauge.run(model, ids[:1], tmp_path / "y.npz", on=BOARD)
    limit = f"ulimit -f {(sizes[-1] - 1) // 512}"
    on = f"{BOARD}{bare_python(tmp_path / 'python', before=limit)}"
    result = calibrated(model, ids, on, **options)
    assert result.verdict == "met"
    assert any("Cannot store the model" in (each.failure or "") for each in result.attempts)
    with pytest.raises(OptionError, match=r"Cannot store the model.*Free some space"):
        narrowgauge.run(product(tmp_path), X, tmp_path / "z.npz", on=on)


def test_a_busy_and_throttled_device_is_reported(device, tmp_path, caplog):
    script(tmp_path / "tools/vcgencmd", "echo throttled=0x50005")
    python = bare_python(tmp_path / "python", before=f"PATH={tmp_path}/tools:$PATH")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other_work:
        try:
            model, on = onnx_network(tmp_path), f"{BOARD}{python}"
            result = narrowgauge.benchmark(model, seconds=1, threads=1, on=on)
        finally:
            other_work.kill()
    assert ["was busy" in each for each in result.on.warnings] == [True, False]
    assert "its supply's voltage is too low. " in result.on.warnings[1]
    assert result.on.warnings[1] in caplog.text


@pytest.mark.parametrize(
    ("kind", "state", "is_throttled"),
    [("cpufreq-cpu0", 2, True), ("cpufreq-cpu0", 0, False), ("pwm-fan", 3, False)],
)
def test_a_lowered_clock_is_throttling_and_a_fan_is_not(
    tmp_path, monkeypatch, kind, state, is_throttled
):
    monkeypatch.setattr(disturbance, "SYSTEM", tmp_path)
    (cooler := tmp_path / "class/thermal/cooling_device0").mkdir(parents=True)
    (cooler / "type").write_text(f"{kind}\n")
    (cooler / "cur_state").write_text(f"{state}\n")
    found = list(disturbance.disturbances_since(disturbance.read_load()))
    assert found == [("throttled", "it is hot")] * is_throttled


@pytest.mark.parametrize(
    ("flags", "evidence"),
    [
        ("5", "its supply's voltage is too low"),
        ("c", "it is hot"),
        ("4", "its firmware slows it down"),
    ],
)
def test_a_raspberry_pi_is_called_hot_only_where_it_says_so(tmp_path, monkeypatch, flags, evidence):
    monkeypatch.setattr(disturbance, "SYSTEM", tmp_path)
    (firmware := tmp_path / "devices/platform/soc/soc:firmware").mkdir(parents=True)
    (firmware / "get_throttled").write_text(flags)
    assert disturbance.disturbances_since(disturbance.read_load()) == (("throttled", evidence),)
