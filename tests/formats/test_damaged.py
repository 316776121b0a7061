import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from narrowgauge import ModelError, NarrowgaugeError
from narrowgauge.api.extract import extract
from narrowgauge.api.inspect import inspect
from narrowgauge.api.load import load
from narrowgauge.report.inspection_text import listing, summary
from tests.support import needs
from tests.support.tiny_models import BRANCHING, write_ir, write_onnx, write_tflite_loop


def copied(name):
    def write(path):
        path.write_bytes(needs.shared(f"models/{name}").read_bytes())
        return path

    return write


WRITERS = {
    "m.onnx": write_onnx,
    "branching.onnx": lambda path: write_onnx(path, BRANCHING, {"w": (2,)}),
    "m.tflite": write_tflite_loop,
    "custom.tflite": copied("tflite-micro/audio_preprocessor_int8.tflite"),
    "m.circle": copied("circle/while_000.circle"),
    "m.xml": lambda path: write_ir(path, write_onnx(path.with_suffix(".onnx"))),
}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
NUMBERS = [b"", b"-1", b"0", b"1", b"99999999999", b"x", b"1,2,3", b"1e999", b"..."]
WORDS = [b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"\0\0\0\0", b"\0\0\0\x80"]


@pytest.fixture(params=WRITERS)
def model(request, tmp_path):
    return WRITERS[request.param](tmp_path / request.param)


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9])
def test_truncated(model, share):
    model.write_bytes(model.read_bytes()[: int(model.stat().st_size * share)])
    with pytest.raises(ModelError, match="Export or download it again"):
        load(model)


def test_mislabelled(model):
    other = model.rename(model.with_name("x.tflite" if model.suffix == ".onnx" else "x.onnx"))
    with pytest.raises(ModelError, match=f"Rename it to x{model.suffix}"):
        load(other)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", POINTER, "git lfs pull"),
        ("m.tflite", b"\n<!DOCTYPE html><html>", "a web page"),
        ("m.pt", b"PK\x03\x04....", "a PyTorch checkpoint"),
        ("m.txt", b"hello there", "not an ONNX, TFLite"),
        ("m.xml", b"<annotation/>", "not an OpenVINO IR"),
        ("m.xml", b'<net version="7"><layers/></net>', "IR version 7"),
        (
            "m.xml",
            b'<!DOCTYPE net [<!ENTITY a "b">]><net name="&a;"/>',
            "entities, which are refused",
        ),
    ],
)
def test_other_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        load(tmp_path / name)


def test_an_irs_weights(tmp_path):
    path, weights = WRITERS["m.xml"](tmp_path / "m.xml"), tmp_path / "m.bin"
    with pytest.raises(ModelError, match="holds only weights"):
        load(weights)
    for content, message in ((b"1234", "m.bin is truncated"), (POINTER, "m.bin is a Git LFS")):
        weights.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            load(path)
    weights.unlink()
    with pytest.raises(ModelError, match=r"m\.bin, which is missing"):
        load(path)


def mutations(data, is_text):
    """Lists of (start, end, replacement)."""
    if is_text:
        values = [each.span() for each in re.finditer(rb'(?<==")[^"]*|(?<=<dim>)[^<]*', data)]
        edit = st.builds(
            lambda at, new: (*at, new), st.sampled_from(values), st.sampled_from(NUMBERS)
        )
    else:
        new = st.binary(min_size=1, max_size=1) | st.sampled_from(WORDS)
        edit = st.builds(lambda at, new: (at, at + len(new), new), st.integers(0, len(data)), new)
    return st.lists(edit, min_size=1, max_size=3)


def use(path):
    result = inspect(path, values=True)
    result.model_dump_json()
    assert summary(result, 80)
    assert list(listing(result, 2))
    extract(path, ops=0, output=path.with_stem("cut"))


def test_a_mutated_file_opens_or_gets_a_message_in_little_memory(model):
    original = model.read_bytes()
    use(model)

    @settings(max_examples=60)
    @given(mutations(original, model.suffix == ".xml"))
    def check(edits):
        data = bytearray(original)
        for start, end, new in sorted(edits, reverse=True):
            data[start:end] = new
        model.unlink()  # the old one may still be mapped
        model.write_bytes(data)
        tracemalloc.start()
        try:
            use(model)
        except NarrowgaugeError:
            pass
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 50e6

    check()
