"""`hf://`, with the real client and a Hub on loopback."""

import json
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import narrowgauge
from narrowgauge import DataError, ModelError
from narrowgauge.data.companions import find_companion, model_class_names
from narrowgauge.files import locate
from tests.calibrate.support import COUNTED, normal, outputs, sqnr, write
from tests.data.support import save_images
from tests.support import mock_hub
from tests.support.command import run
from tests.support.tiny_models import write_ir, write_onnx

SAMPLES = normal(8, 16, 8, 8)
STORED = Path(__file__).parents[1] / "promises" / "stored" / "3"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """`hub.call` runs a function in another process: the client reads its settings on import."""
    with mock_hub.MockHub() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        patch.setenv("HF_ENDPOINT", server.url)
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            patch.delenv(name, raising=False)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            server.call = lambda *given, **named: pool.submit(*given, **named).result()
            yield server
        server.shutdown()


def files_in(folder, prefix=""):
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return {prefix + file.relative_to(folder).as_posix(): file for file in files}


@pytest.mark.parametrize(
    ("name", "saving"),
    [
        ("one", {"location": "anything.dat"}),
        ("long", {"location": "w" * 150}),
        ("many", {"all_tensors_to_one_file": False}),
    ],
)
def test_external_data_comes_with_the_model(hub, tmp_path, name, saving):
    model = write(tmp_path, save_as_external_data=True, **saving)
    hub.publish(f"acme/{name}", files_in(tmp_path, "onnx/") | {"onnx/other.onnx_data": b"large"})
    address, output = f"hf://acme/{name}/onnx/model.onnx", tmp_path / "out.onnx"
    hub.call(narrowgauge.run, address, SAMPLES, output=tmp_path / "y.npz")
    found = np.load(tmp_path / "y.npz")["y"].reshape(8, 10)
    np.testing.assert_allclose(found, outputs(model, SAMPLES)[0], atol=1e-5)
    hub.call(narrowgauge.calibrate, address, SAMPLES, search=False, output=output, **COUNTED)
    assert sqnr(model, output, SAMPLES) > 20
    assert "onnx/other.onnx_data" not in hub.downloads


def test_a_model_runs_where_the_cache_spreads_its_files(hub, tmp_path):
    """huggingface-hub 2 moves each large file to a folder named after its hash, behind a link."""
    model = write(tmp_path, save_as_external_data=True, location="model.onnx_data")
    hub.publish("acme/spread", files_in(tmp_path) | {"config.json": b"{}"})
    for number, file in enumerate(hub.call(locate, "hf://acme/spread", "model").parent.iterdir()):
        (store := tmp_path / f"{number:02}").mkdir()
        blob = file.resolve()
        blob.symlink_to(blob.rename(store / blob.name))
    hub.call(narrowgauge.run, "hf://acme/spread", SAMPLES, output=tmp_path / "y.npz")
    found = np.load(tmp_path / "y.npz")["y"].reshape(8, 10)
    np.testing.assert_allclose(found, outputs(model, SAMPLES)[0], atol=1e-5)
    assert hub.call(narrowgauge.inspect, "hf://acme/spread").format == "onnx"
    assert find_companion(hub.call(locate, "hf://acme/spread", "model"), "config.json")


def test_weights_that_the_repository_lacks_are_named(hub, tmp_path):
    model = write(tmp_path, save_as_external_data=True, location="lost.dat")
    hub.publish("acme/lost", {"model.onnx": model})
    with pytest.raises(ModelError, match=r"Could not download hf://acme/lost\S*/lost.dat"):
        hub.call(narrowgauge.inspect, "hf://acme/lost/model.onnx")


def test_an_ir_comes_with_its_bin(hub, tmp_path):
    model = write(tmp_path)
    ir = write_ir(tmp_path / "net.xml", model)
    hub.publish("acme/ir", {"net.xml": ir, "net.bin": ir.with_suffix(".bin"), "notes.xml": b"<a/>"})
    hub.call(narrowgauge.run, "hf://acme/ir", SAMPLES, output=tmp_path / "y.npz")
    found = np.load(tmp_path / "y.npz")["y"].reshape(8, 10)
    np.testing.assert_allclose(found, outputs(model, SAMPLES)[0], atol=1e-4)


def test_a_generative_repository_comes_without_its_other_weights(hub, tmp_path):
    local, others = STORED / "decoder", {"model.safetensors": b"1", "onnx/model_q4.onnx": b"2"}
    files = files_in(local)
    hub.publish("acme/decoder", others | {"onnx/model.onnx": files.pop("model.onnx")} | files)
    options = {"search": False, "output": tmp_path / "out", "reply_length": 2}
    hub.call(narrowgauge.calibrate, "hf://acme/decoder", ["bada kiki lu " * 40], **options)
    assert files_in(tmp_path / "out").keys() == {"onnx/model.onnx", *files}
    assert not others.keys() & hub.downloads


def test_companions_come_too_and_serve_offline(hub, tmp_path, monkeypatch):
    config = json.dumps({"id2label": {"0": "cat", "1": "dog"}}).encode()
    names = ("tokenizer.json", "preprocessor_config.json", "vocab.json", "1_Pooling/config.json")
    files = {"onnx/model.onnx": write(tmp_path), "onnx/config.json": config, "config.json": b"{}"}
    hub.publish("acme/full", files | {name: name.encode() for name in names})
    address = "hf://acme/full/onnx/model.onnx"
    local = hub.call(locate, address, "model")
    assert [find_companion(local, name).read_text() for name in names[:3]] == list(names[:3])
    assert hub.call(find_companion, "hf://acme/full", names[3]).read_text() == names[3]
    assert hub.call(find_companion, address, "absent.json") is None
    assert hub.call(model_class_names, address) == ("cat", "dog")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as offline:
        assert offline.submit(locate, address, "model").result() == local
        assert offline.submit(model_class_names, address).result() == ("cat", "dog")


@pytest.mark.parametrize(
    ("written", "revision"), [("v2", "v2"), ("refs/pr/3", "refs/pr/3"), ("a%2Fb", "a/b")]
)
def test_a_revision_holds_for_every_file(hub, written, revision):
    hub.publish("acme/tagged", {"model.onnx": b"main", "config.json": b"main"})
    hub.publish(
        "acme/tagged", dict.fromkeys(("model.onnx", "config.json"), written.encode()), revision
    )
    address = f"hf://acme/tagged@{written}/model.onnx"
    assert hub.call(locate, address, "model").read_text() == written
    assert hub.call(find_companion, address, "config.json").read_text() == written


def test_a_repository_gives_its_model_or_asks_which(hub):
    hub.publish("acme/usual", {"onnx/model.onnx": b"a", "onnx/model_int8.onnx": b"b"})
    assert hub.call(locate, "hf://acme/usual", "model").read_text() == "a"
    hub.publish("acme/parts", {"encoder.onnx": b"a", "decoder.onnx": b"b"})
    with pytest.raises(ModelError, match=r"Name one:\s+hf://acme/parts/encoder.onnx\s+hf://"):
        hub.call(locate, "hf://acme/parts", "model")


def test_a_data_set_reads_like_its_local_copy(hub, tmp_path):
    names = [f"val.v1/{kind}/{number}.png" for kind in "abcde" for number in range(2)]
    local = save_images(tmp_path / "set", *names, "train/a/0.png")
    np.savez(local / "rows.npz", x=SAMPLES)
    hub.publish("datasets/acme/set", files_in(local), "v1")
    text = "net (float[N, 3, 8, 8] x) => (float[N, 5] y) { f = Flatten (x)  y = MatMul (f, w) }"
    model = write_onnx(tmp_path / "net.onnx", text, {"w": (192, 5)})
    found, expected = (
        hub.call(narrowgauge.evaluate, model, f"{place}/val.v1", preprocess="unit")
        for place in ("hf://datasets/acme/set@v1", local)
    )
    assert (found.runs[0].samples, found.metrics) == (10, expected.metrics)
    assert "train/a/0.png" not in hub.downloads
    file = hub.call(locate, "hf://datasets/acme/set@v1/rows.npz", "data", DataError)
    np.testing.assert_array_equal(np.load(file)["x"], SAMPLES)
    whole = hub.call(locate, "hf://datasets/acme/set@v1", "data", DataError)
    assert files_in(whole).keys() == files_in(local).keys()


def test_a_gated_repository_speaks_for_itself(hub):
    hub.publish("acme/gated", {"model.onnx": b"secret"})
    done = run("inspect", "hf://acme/gated/model.onnx")
    assert (done.returncode, mock_hub.GATED in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("address", "said"),
    [
        ("hf://gpt2", "Write it as hf://owner/repo"),
        ("hf://datasets/acme", "Write it as hf://owner/repo"),
        ("hf://acme/small/../x.onnx", "Write it as hf://owner/repo"),
        ("hf://acme/absent/model.onnx", "Repository Not Found"),
        ("hf://acme/small@absent/model.onnx", "Revision Not Found"),
        ("hf://acme/small/absent", "has no file or folder absent"),
        ("hf://acme/small", "has no ONNX"),
    ],
)
def test_a_wrong_address_is_explained(hub, address, said):
    hub.publish("acme/small", {"README.md": b""})
    with pytest.raises(ModelError, match=said):
        hub.call(locate, address, "model")


@pytest.mark.parametrize("path", ["", "/model.safetensors"])
def test_a_repository_of_checkpoints_gets_its_export_command(hub, path):
    config = {"model_type": "bert", "architectures": ["BertForTokenClassification"]}
    hub.publish("acme/ner", {"config.json": json.dumps(config).encode(), "model.safetensors": b"w"})
    command = "optimum-cli export onnx --model acme/ner --task token-classification .*ner-onnx"
    with pytest.raises(ModelError, match=command):
        hub.call(narrowgauge.inspect, f"hf://acme/ner{path}")
    assert "model.safetensors" not in hub.downloads
