"""What validation refuses, and how launchers are chosen."""

import pickle
import re

import numpy as np
import pytest
from PIL import Image

from narrowgauge import ModelError, OptionError
from narrowgauge.graph import Port
from narrowgauge.options.groups import CheckerOptions
from tests.accuracy_checker.support import model_entry, write_config
from tests.support.opening import check_config, resolve_job, resolve_jobs

CONFIG = """\
models:
  - name: net
    launchers:
      - framework: onnx_runtime
        adapter: classification
    datasets:
      - name: set
        annotation_conversion: {converter: imagenet, annotation_file: val.txt}
        preprocessing:
          - type: resize
            size: 8
        metrics:
          - type: accuracy
"""
PORT = Port("data", np.dtype("float32"), (1, 3, 8, 8))


def refusal(folder, text, **options):
    (folder / "a.yml").write_text(text)
    with pytest.raises(OptionError) as caught:
        check_config(config=folder / "a.yml", **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("onnx_runtime", "onnx_runtim", ":4: .*Did you mean onnx_runtime"),
        ("onnx_runtime", "tf", ":4: the framework `tf` is not supported"),
        ("classification", "reid", ":5: the adapter `reid` is not supported"),
        ("classification", "ssd", ":13: this is for classification, but the adapter"),
        ("imagenet", "mnist", ":8: the converter `mnist`"),
        ("resize", "warp", ":10: the preprocessing step `warp`"),
        ("size: 8", "size: 8\n            factor: 2", ":12: .*`resize` does not support `factor`"),
        ("size: 8", "size: -8", ":11: .*cannot use `size: -8`"),
        ("size: 8", "dst_width: 8", ":10: .*dst_height and dst_width together"),
        ("size: 8", "size: 8\n            size: 9", ":12: `size` is given twice"),
        ("preprocessing", "preprocesing", ":9: the dataset does not support `preprocesing`"),
        ("- type: accuracy", "- accuracy", ":12: `metrics` must be a list"),
        ("type: accuracy", "type: [a]", ":13: the metric needs a name"),
        ("name: set", "name: set\n        subsample_size: half", ":8: .*a share such as 10%"),
        ("annotation_conversion: {", "annotation: a.pickle #", ":8: .*never opened"),
        ("annotation_conversion: {", "#", ":7: .*--definitions"),
        ("size: 8", "size: !!python/object/apply:int ['8']", ":11: not valid, plain YAML"),
        ("    datasets", "\tdatasets", ":6: not valid"),
        ("models:", "evaluations:", ":1: `evaluations` is not supported"),
        (CONFIG, "", "not an Accuracy Checker file"),
        (CONFIG, "models: &a [*a]", "expands to more than"),
        (CONFIG, "models: " + "[" * 100 + "]" * 100, ":1: nested more than 64 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_problem_is_named_with_its_line(tmp_path, old, new, expected):
    assert re.search(expected, refusal(tmp_path, CONFIG.replace(old, new)))


def test_all_problems_are_named_at_once_in_their_own_files(tmp_path):
    definitions = tmp_path / "defined.yml"
    definitions.write_text("datasets:\n  - name: set\n    reader: dicom_reader\n")
    text = CONFIG.replace("resize", "warp").replace("accuracy", "psnr")
    places = re.findall(r"\w+\.yml:\d+", refusal(tmp_path, text, definitions=definitions))
    assert places == ["a.yml:10", "a.yml:13", "defined.yml:3"]


def test_aliases_work_within_a_bound(tmp_path):
    merged = CONFIG.replace("- type: resize", "- &r\n            type: resize")
    (tmp_path / "a.yml").write_text(
        merged.replace("size: 8", "size: 8\n          - {<<: *r, size: 4}")
    )
    (tmp_path / "net.onnx").touch()
    job = resolve_job(tmp_path / "net.onnx", config=tmp_path / "a.yml")
    assert [step.size for step in job.pipeline.dataset.preprocessing] == [8, 4]
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    assert "expands to more than" in refusal(tmp_path, "\n".join(["l0: &l0 [1]", *levels]))


@pytest.fixture
def two(tmp_path):
    """A config with an entry for ONNX Runtime and one for OpenVINO."""
    openvino = [
        {"framework": "dlsdk", "device": "CPU", "tags": ["FP32"], "cpu_extensions": "AUTO"},
        {"framework": "dlsdk", "device": "GPU", "tags": ["FP16"], "model": "half.xml"},
    ]
    for name in ("net.onnx", "net.xml", "net.bin", "half.xml"):
        (tmp_path / name).touch()
    config = write_config(tmp_path, model_entry(), model_entry(launchers=openvino))
    return {"config": config, "models": tmp_path}


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("net.onnx", {}, "net.onnx onnx_runtime onnxruntime cpu"),
        ("net.xml", {}, "net.xml dlsdk openvino cpu"),
        ("net.onnx", {"runtime": "openvino"}, "net.onnx onnx_runtime openvino cpu"),
        ("net.onnx", {"target_framework": "openvino"}, "net.onnx dlsdk openvino cpu"),
        ("net.xml", {"target_framework": "onnx_runtime"}, "net.xml onnx_runtime openvino cpu"),
        (None, {"runtime": "openvino"}, "net.xml dlsdk openvino cpu"),
        (None, {"runtime": "openvino", "device": "GPU"}, "half.xml dlsdk openvino gpu"),
        (None, {"target_tags": ["INT8,FP16"], "device": "CPU"}, "half.xml dlsdk openvino cpu"),
    ],
)
def test_choosing_a_launcher(two, model, options, expected):
    job = resolve_job(model and two["models"] / model, **two, **options)
    framework = job.pipeline.target.launcher.framework
    assert f"{job.model.name} {framework} {job.runtime} {job.device}" == expected


def test_a_launcher_for_another_format_must_be_asked_for(two):
    (model := two["models"] / "net.tflite").touch()
    config = write_config(two["models"], model_entry())
    with pytest.raises(OptionError, match="--target-framework onnx_runtime"):
        resolve_job(model, config=config)
    assert resolve_job(model, config=config, target_framework="onnx_runtime").runtime == "litert"


def test_the_files_that_exist_decide(two):
    with pytest.raises(OptionError, match=r"Several launchers.*--runtime"):
        resolve_job(**two)
    (two["models"] / "net.onnx").unlink()
    assert resolve_job(**two).model.name == "net.xml"
    (two["models"] / "net.xml").unlink()
    with pytest.raises(ModelError, match=r"net\.onnx.*net\.xml.*--models"):
        resolve_job(**two)


def test_several_models_are_several_jobs_and_none_is_skipped(tmp_path):
    options = {"config": write_config(tmp_path, model_entry("a"), model_entry("b"))}
    (tmp_path / "a.onnx").touch()
    with pytest.raises(ModelError, match=r"b\.onnx"):
        resolve_jobs(**options)
    (tmp_path / "b.onnx").touch()
    assert [job.name for job in resolve_jobs(**options)] == ["a", "b"]
    assert resolve_job(tmp_path / "b.onnx", **options).name == "b"
    with pytest.raises(OptionError, match="one model and one dataset"):
        resolve_job(**options)


def test_options_that_select_nothing(two):
    with pytest.raises(OptionError, match="tags FP16"):
        check_config(target_tags=["INT8"], **two)
    with pytest.raises(OptionError, match=r"It has: accuracy \(type accuracy\)"):
        check_config(metric_name="map", **two)
    with pytest.raises(OptionError, match="--subset-size 0"):
        check_config(subset_size=0, **two)
    with pytest.raises(OptionError, match="--source goes with"):
        CheckerOptions(source="x")


@pytest.fixture
def images(tmp_path):
    (tmp_path / "net.onnx").touch()
    (tmp_path / "val.txt").write_text("".join(f"{n}.png {n}\n" for n in range(10)))
    for number in range(10):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / f"{number}.png")
    return tmp_path


@pytest.mark.parametrize("size", [3, "35%"])
def test_a_subset_is_the_one_that_accuracy_checker_draws(images, size):
    config = write_config(images, model_entry(subsample_size=size))
    np.random.seed(666)
    with resolve_job(config=config).open([PORT]).samples as samples:
        assert samples.labels == np.random.choice(10, 3, replace=False).tolist()


def test_the_annotation_cache_is_left_alone(images):
    (images / "cache.pickle").write_bytes(pickle.dumps(["stale"]))
    config = write_config(images, model_entry(annotation="cache.pickle"))
    with resolve_job(config=config, annotations=images).open([PORT]).samples as samples:
        assert samples.labels == list(range(10))
    assert pickle.loads((images / "cache.pickle").read_bytes()) == ["stale"]


def test_a_config_loads_an_extension_only_from_the_folder_that_the_user_names(images):
    (images / "trusted").mkdir()
    for file in ("ops.so", "trusted/ops.so"):
        (images / file).touch()

    def loaded(written, **options):
        launcher = {"framework": "dlsdk", "model": "net.onnx", "cpu_extensions": written}
        config = write_config(images, model_entry(launchers=[launcher]))
        return resolve_job(config=config, **options).extensions

    allowed = {"extensions": images / "trusted"}
    assert loaded("ops.so", **allowed) == (images / "trusted/ops.so",)
    assert loaded("AUTO") == ()
    for written, options in (
        ("ops.so", {}),
        ("../ops.so", allowed),
        (str(images / "ops.so"), allowed),
    ):
        with pytest.raises(OptionError, match=r"runs code.*--extensions"):
            loaded(written, **options)


def test_declared_inputs(images):
    inputs = [
        {"name": "data", "layout": "NHWC"},
        {"name": "fixed", "type": "CONST_INPUT", "value": [[600, 1024, 1]]},
        {"name": "info", "type": "IMAGE_INFO"},
    ]
    launcher = {"framework": "onnx_runtime", "model": "net.onnx", "inputs": inputs}
    job = resolve_job(config=write_config(images, model_entry(launchers=[launcher])))
    ports = [Port(name, PORT.dtype, (1, 3)) for name in ("fixed", "info")]
    with job.open([Port("data", PORT.dtype, (None,) * 4), *ports]).samples as samples:
        fed = samples.load(4).inputs
    assert fed["data"][0, 0, 0].tolist() == [0, 0, 4]
    assert (fed["fixed"].tolist(), fed["info"].tolist()) == ([[600, 1024, 1]], [[8, 8, 1]])
    with pytest.raises(ModelError, match="names the input data"):
        job.open(ports)
