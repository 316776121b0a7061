"""--platform web: onnxruntime-web under Node, and the same model in a real page."""

import json
import os

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge import OptionError
from narrowgauge.execution.lending import with_lent_code
from narrowgauge.measure import disturbance
from narrowgauge.runtimes import WEB, get
from narrowgauge.runtimes.contract import LoadOptions
from tests.conformance import classifier
from tests.support.bare_runtimes import run_bare
from tests.support.command import refusal, run
from tests.support.tiny_models import write_onnx
from tests.support.toy_decoder import SHORT, prose, write_decoder

IN_A_PAGE = """async ([values, dims]) => {
  const ort = await import("/ort.wasm.min.mjs");
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create("/model.onnx");
  const { y } = await session.run({ x: new ort.Tensor("float32", values, dims) });
  return Array.from(y.data);
}"""


@pytest.fixture
def model(tmp_path):
    return classifier.as_onnx(tmp_path, classifier.weights())


def on_node(model, x, folder):
    narrowgauge.run(model, x, folder / "y.npz", runtime="onnxruntime-web", force=True)
    return np.load(folder / "y.npz")["y"]


def test_a_page_in_chromium_gives_what_node_gave(web, browser, model, tmp_path):
    x, options = classifier.images(1, seed=3), {"platform": "web", "search": False}
    written = narrowgauge.calibrate(
        model, classifier.images(32), output=tmp_path / "m.onnx", **options
    )
    page = browser.new_page()

    def serve(route):
        name = route.request.url.rpartition("/")[2]
        if not name:
            return route.fulfill(body="<!doctype html>", content_type="text/html")
        file = written.output if name == "model.onnx" else web / "dist" / name
        kind = {".mjs": "text/javascript", ".wasm": "application/wasm"}.get(file.suffix)
        return route.fulfill(path=file, content_type=kind)

    page.route("**/*", serve)  # every request is answered here, and none reaches a socket
    page.goto("http://localhost/")
    in_page = page.evaluate(IN_A_PAGE, [x.ravel().tolist(), x.shape])

    assert written.integer_share > 0.99
    np.testing.assert_allclose(in_page, on_node(written.output, x, tmp_path).ravel(), atol=1e-6)


def test_weights_beside_the_model_are_loaded(web, model, tmp_path):
    x, expected = classifier.images(1), run_bare(model, {"x": classifier.images(1)})["y"]
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights.bin")
    np.testing.assert_allclose(on_node(model, x, tmp_path).ravel(), expected.ravel(), atol=1e-4)


def test_an_output_larger_than_a_pipe_arrives_whole(web, tmp_path):
    text = "g (float[1, 2000000] x) => (float[1, 2000000] y) { y = Neg(x) }"
    x = np.arange(2_000_000, dtype=np.float32)[None]
    found = on_node(write_onnx(tmp_path / "m.onnx", text, {}), x, tmp_path)
    assert np.array_equal(found.ravel(), -x.ravel())


def test_what_node_computes_is_no_other_work(web, model):
    session = get(WEB).load(model, with_lent_code("onnx", LoadOptions()))
    assert session.process._process.pid in disturbance.OWN_HELPERS
    assert disturbance.read_load().own_work > sum(os.times()[:2]) + 0.1


def test_a_folder_gets_the_names_that_a_browser_loads(web, tmp_path):
    model = write_decoder(tmp_path / "model")
    options = {"platform": "web", "objective": "size", "timing_iterations": 1, **SHORT}
    result = narrowgauge.calibrate(
        model, [prose()], output=tmp_path / "out", threshold=3, **options
    )

    models = [file.relative_to(result.output).as_posix() for file in result.output.rglob("*.onnx*")]
    assert models == ["onnx/model_quantized.onnx"]
    config = json.loads((result.output / "config.json").read_text())
    assert config["transformers.js_config"] == {"dtype": "q8"}
    assert (result.setting.platform, result.setting.runtime) == ("web", "onnxruntime-web")
    again = narrowgauge.apply(model, result.plan, tmp_path / "again").output
    assert (again / models[0]).read_bytes() == (result.output / models[0]).read_bytes()
    assert (
        narrowgauge.evaluate(again, [prose(300)], max_length=32).runs[0].metrics["perplexity"] > 1
    )


def test_without_the_package_it_stops_with_the_install_command(model, tmp_path):
    np.save(data := tmp_path / "x.npy", classifier.images(8))
    bare = {"cwd": tmp_path, "env": os.environ | {"NODE_PATH": "", "PATH": ""}}
    message = refusal("calibrate", model, "--data", data, "--platform", "web", **bare)
    assert "npm install onnxruntime-web" in " ".join(message.split())
    assert "npm install onnxruntime-web" in " ".join(run("doctor", **bare).stdout.split())


@pytest.mark.parametrize("options", [{"threads": 2}, {"runtime": "openvino"}, {"device": "cuda"}])
def test_what_cannot_be_followed_is_refused(web, model, tmp_path, options):
    with pytest.raises(OptionError, match=f"--{next(iter(options))}"):
        narrowgauge.calibrate(
            model, classifier.images(40), output=tmp_path / "m.onnx", platform="web", **options
        )
