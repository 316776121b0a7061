import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from narrowgauge import DataError, OptionError
from narrowgauge.data import numpy_files
from narrowgauge.data.generated import generate_inputs
from narrowgauge.data.shapes import parse_shapes
from narrowgauge.graph.tensor import Quantization
from tests.data.support import port, read_all
from tests.support.opening import open_samples

X = np.random.default_rng(0).normal(size=(6, 3, 8, 8))
Y = np.array([2, 0, 1, 1, 0, 2])


def stacked(samples, name="x"):
    return np.concatenate([sample.inputs[name] for sample in samples])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored",
    [X, X.transpose(0, 2, 3, 1), X[:, None], np.asfortranarray(X), X.astype(">f8")],
    ids=["float64", "nhwc", "batches-of-one", "fortran", "big-endian"],
)
@pytest.mark.parametrize("batch", [None, 1, 4])
def test_npz_arrives_in_the_models_layout_and_type(tmp_path, save, stored, batch):
    save(tmp_path / "d.npz", x=stored, labels=Y)
    samples = read_all(tmp_path / "d.npz", [port(batch, 3, 8, 8)])
    np.testing.assert_array_equal(stacked(samples), X.astype(np.float32), strict=True)
    assert [sample.label for sample in samples] == list(Y)


def test_inputs_without_a_batch_axis_come_whole(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.ones((5, 7)), state=np.ones((5, 2, 1, 4)), rate=16000)
    ports = [port(None, 7), port(2, 1, 4, name="state"), port(name="rate", dtype="int64")]
    inputs = read_all(tmp_path / "d.npz", ports)[4].inputs
    assert [each.shape for each in inputs.values()] == [(1, 7), (2, 1, 4), ()]


def test_floats_are_quantized_for_an_integer_input():
    ports = [port(1, 3, dtype="int8", quantization=Quantization((0.5,), (-3,)))]
    assert stacked(read_all([np.array([0, 1, 900.0])], ports)).tolist() == [[-3, -1, 127]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.where(np.arange(6)[:, None, None, None] == 5, np.nan, X)}, "sample 5 holds NaN"),
        ({"x": X * np.inf}, "infinite"),
        ({"x": X[:, :, :7]}, r"\[3, 7, 8\].*takes \[\?, 3, 8, 8\]"),
        ({"a": X, "b": X}, "no array for the model's input x"),
        ({"x": X, "labels": Y[:5]}, "x has 6, labels has 5"),
        ({"x": np.array([{}], object)}, "never unpickled"),
        ({"x": X[:0]}, "no samples"),
    ],
)
def test_bad_arrays_are_refused_on_opening(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(DataError, match=message):
        open_samples(tmp_path / "d.npz", [port(None, 3, 8, 8)], None).__enter__()


@pytest.mark.parametrize("name", ["d.npz", "d.npy"])
def test_a_truncated_file_is_refused(tmp_path, name):
    file = tmp_path / name
    (np.savez if name == "d.npz" else np.save)(file, X)
    file.write_bytes(file.read_bytes()[:-300])
    with pytest.raises(DataError, match="not a whole NumPy file"):
        read_all(file)


def test_an_archive_too_large_to_unpack_is_refused(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "d.npz", x=X)
    monkeypatch.setattr(numpy_files, "scratch_room", lambda: X.nbytes // 2)
    with pytest.raises(DataError, match=r"Unpacking .* scratch space"):
        read_all(tmp_path / "d.npz")


def test_fractions_are_never_cut_off_for_an_integer_input():
    with pytest.raises(DataError, match="takes uint8"):
        read_all(X, [port(None, 3, 8, 8, dtype="uint8")])


def test_raw_pixels_are_noticed_and_can_be_preprocessed(caplog):
    pixels = np.full((2, 8, 8, 3), 51, np.uint8)
    with pytest.raises(DataError, match="--preprocess raw"):
        read_all(pixels)
    for ports in ([port(None, 3, 8, 8)], [port(None, 3, None, None)]):
        assert (stacked(read_all(pixels, ports, preprocess="raw")) == 51).all()
    assert stacked(read_all(pixels.astype("f"))).max() == 51
    assert "0 to 255" in caplog.text
    assert stacked(read_all(pixels, preprocess="unit")).max() == np.float32(0.2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: zip(X, Y, strict=True),
        lambda: (X, Y),
        lambda: {"x": X, "labels": Y},
        lambda: [[X[:4], Y[:4]], [X[4:], Y[4:]]],
        lambda: ({"x": x[None], "label": y} for x, y in zip(X, Y, strict=True)),
        lambda: [({"x": x}, np.eye(3)[y]) for x, y in zip(X, Y, strict=True)],
    ],
    ids=["one-shot", "two-arrays", "dict", "batches", "dicts", "one-hot"],
)
def test_iterables_can_be_read_again_in_any_order(make):
    with open_samples(make(), [port(None, 3, 8, 8)], None) as samples:
        for order in ([5, 0, 3], range(6)):
            read = list(samples.read(order))
            np.testing.assert_array_equal(stacked(read), X[list(order)].astype(np.float32))
            assert [sample.label for sample in read] == list(Y[list(order)])


def test_fingerprints_follow_inputs_and_the_digest_labels_too():
    data, digests = [X[0], X[1], X[0]], set()
    for labels in ([0, 1, 2], [0, 1, 2], [0, 1, 1]):
        with open_samples(data, [port(1, 3, 8, 8)], None, labels=labels) as samples:
            assert samples.fingerprint(0) == samples.fingerprint(2) != samples.fingerprint(1)
            digests.add(samples.digest())
    assert len(digests) == 2


def test_memory_does_not_grow_with_a_generator():
    def peak(count):
        tracemalloc.start()
        data = (np.full((3, 128, 128), index / 7, np.float32) for index in range(count))
        with open_samples(data, [port(1, 3, 128, 128)], None) as samples:
            assert sum(1 for _ in samples.read(range(count))) == count
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(300) - peak(30) < 20 * 3 * 128 * 128 * 4


def test_a_reader_plugs_in_and_its_failures_name_the_line(tmp_path):
    (tmp_path / "d.bin").write_bytes(bytes([1, 2, 3, 4]))
    (tmp_path / "mine.py").write_text(
        "import numpy as np\n"
        "def read(path):\n"
        "    for value in path.read_bytes():\n"
        "        yield np.full(2, value), {'boxes': [[0, 0, value, 1]], 'classes': [7]}\n"
        "def broken(path):\n"
        "    yield 1 / 0\n"
    )

    def read(name):
        return read_all(tmp_path / "d.bin", [port(1, 2)], reader=f"{tmp_path}/mine.py:{name}")

    assert stacked(read("read"))[:, 0].tolist() == [1, 2, 3, 4]
    assert read("read")[2].label.xyxy.tolist() == [[0, 0, 3, 1]]
    with pytest.raises(DataError, match=r"mine\.py, line 6: ZeroDivisionError"):
        read("broken")
    with pytest.raises(OptionError, match="It has: read, broken"):
        read("other")


def test_an_axis_of_length_zero_is_valid(tmp_path):
    ports = [port(1, 2), port(1, None, 4, name="past"), port(1, 3, None, 4, name="keys")]
    (tmp_path / "each").mkdir()
    arrays = {"x": np.ones((1, 2)), "past": np.ones((1, 0, 4)), "keys": np.ones((1, 3, 0, 4))}
    np.savez(tmp_path / "all.npz", **arrays)
    np.savez(tmp_path / "each/0.npz", **arrays | {"past": np.ones((0, 4))})
    for data in (tmp_path / "all.npz", tmp_path / "each", [arrays]):
        with open_samples(data, ports, None) as samples:
            assert samples.groups() == [0]
            shapes = [each.shape for each in samples.load(0).inputs.values()]
        assert shapes == [(1, 2), (1, 0, 4), (1, 3, 0, 4)]


def test_a_shape_may_empty_a_cache_but_not_the_batch_or_every_input():
    past = replace(port(None, None, 4, name="past"), axis_names=("batch", "p", ""))
    keys = replace(port(None, 2, None, name="keys"), axis_names=("batch", "", "p"))
    ports = [port(None, 2), past, keys]
    inputs = generate_inputs(ports, {"past": parse_shapes("past[1,0,4]", ports)["past"]})
    assert [each.shape for each in inputs.values()] == [(1, 2), (1, 0, 4), (1, 2, 0)]
    for spec, fed in (("past[0,1,4]", ports), ("1,0,4", [past])):
        with pytest.raises(OptionError, match="leaves the model no input"):
            parse_shapes(spec, fed)
