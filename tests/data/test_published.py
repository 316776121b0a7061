"""Data as it is published: Parquet and Arrow, CoNLL, and manifests of segments."""

import io
import json
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

import narrowgauge
from narrowgauge import DataError
from narrowgauge.data.audio import list_clips, read_clip
from narrowgauge.data.samples import Sample
from narrowgauge.measure.transcripts import ErrorRate, lacks_spaces
from tests.data.support import noise, port, read_all, word_model
from tests.data.test_audio import WAVEFORM, tone
from tests.data.test_texts import IDS
from tests.support.toy_decoder import prose, write_decoder


def save_table(path, classes=None, **columns):
    table = pa.table(columns)
    if classes:
        features = {"label": {"names": classes, "_type": "ClassLabel"}}
        stored = {"huggingface": json.dumps({"info": {"features": features}})}
        table = table.replace_schema_metadata(stored)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        writer = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
        with writer(path, table.schema) as file:
            file.write_table(table)
    return path


def encoded(write):
    write(file := io.BytesIO())
    return file.getvalue()


def texts_and_labels(data, model):
    return [(sample.details["text"], sample.label) for sample in read_all(data, IDS, model)]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
def test_texts(tmp_path, name):
    file = save_table(tmp_path / name, idx=[0, 1], sentence=["good", "very bad"], label=[1, 0])
    assert texts_and_labels(file, word_model(tmp_path)) == [("good", 1), ("very bad", 0)]


def test_classes_go_by_name_and_a_hidden_label_is_none(tmp_path):
    model = word_model(tmp_path)
    model.with_name("config.json").write_text('{"id2label": {"0": "POSITIVE", "1": "NEGATIVE"}}')
    columns = {"classes": ["negative", "positive", "unused"], "text": ["good", "bad"]}
    shown = save_table(tmp_path / "shown.parquet", label=[1, 0], **columns)
    hidden = save_table(tmp_path / "hidden.parquet", label=[-1, -1], **columns)
    assert texts_and_labels(shown, model) == [("good", 0), ("bad", 1)]
    assert texts_and_labels(hidden, model) == [("good", None), ("bad", None)]


def test_a_data_set_gives_its_validation_split_and_never_its_readme(tmp_path):
    text = prose(200)
    save_table(tmp_path / "set/data/train-00000-of-00001.parquet", text=[prose(200, seed=1)])
    save_table(tmp_path / "set/data/validation-00000-of-00001.parquet", text=[text])
    (tmp_path / "set/README.md").write_text(prose(200, seed=2))
    model = write_decoder(tmp_path / "model")
    scores = [narrowgauge.evaluate(model, data).metrics for data in (tmp_path / "set", [text])]
    assert scores[0] == scores[1]


def test_images(tmp_path):
    pixels = [noise(8, 8, seed) for seed in range(3)]
    files = [
        encoded(lambda file, own=own: Image.fromarray(own).save(file, "PNG")) for own in pixels
    ]
    cells = [{"bytes": content, "path": None} for content in (*files, None)]
    table = save_table(tmp_path / "a.parquet", image=cells, label=[2, 0, 1, 1])
    samples = read_all(table, [port(1, 8, 8, 3)], preprocess="raw")
    assert [sample.label for sample in samples] == [2, 0, 1]
    assert np.array_equal([sample.inputs["x"][0] for sample in samples], pixels)


@pytest.mark.parametrize("is_decoded", [False, True])
def test_audio(tmp_path, is_decoded):
    sounds = [tone(hertz=hertz) for hertz in (300, 500)]
    flac = [encoded(lambda f, s=s: soundfile.write(f, s, 16000, format="FLAC")) for s in sounds]
    cells = [{"bytes": content, "path": "a.flac"} for content in flac]
    cells = [{"array": s, "sampling_rate": 16000} for s in sounds] if is_decoded else cells
    others = {"file": ["/x/a.flac", "/x/b.flac"], "text": ["one two", "three"], "speaker": [7, 8]}
    table = save_table(tmp_path / "a.parquet", audio=cells, **others)
    samples = read_all(table, WAVEFORM, preprocess="rate=16000")
    assert [sample.details["label_text"] for sample in samples] == others["text"]
    np.testing.assert_allclose([sample.inputs["x"][0] for sample in samples], sounds, atol=1e-4)
    clips = list_clips(table, lambda: tmp_path)
    assert [clip.label for clip in clips] == others["text"]


def test_a_damaged_table_is_named(tmp_path):
    (file := tmp_path / "a.parquet").write_text("version 1\noid sha256:0\n")
    with pytest.raises(DataError, match=r"Cannot read .*a\.parquet.*download it again"):
        read_all(file, IDS, word_model(tmp_path))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "-DOCSTART- -X- -X- O\n\nvery A B-NP B-PER\ngood B I-NP O\n\nbad C B-NP B-LOC\n"),
        ("b.tsv", "#\tsource\t[2009]\n1\tvery\tB-PER\tO\n2\tgood\tO\tO\n\n1\tbad\tB-LOC\tO\n"),
        ("a.tsv", "very\tB-PER\r\ngood\tO\r\n\r\n\r\nbad\tB-LOC"),
        ("a.iob2", "# text = very good\n1\tvery\tB-PER\t-\n2\tgood\tO\t-\n\n1\tbad\tB-LOC\t-\n"),
    ],
)
def test_conll(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    expected = [("very good", ("B-PER", "O")), ("bad", ("B-LOC",))]
    assert texts_and_labels(tmp_path / name, word_model(tmp_path)) == expected


@pytest.mark.parametrize("given_as", ["data", "labels", "found"])
def test_a_manifest_cuts_its_recordings(tmp_path, given_as):
    parts = tone(0.5, hertz=300), tone(0.25, hertz=700)
    for name in ("set", "scratch"):
        (tmp_path / name).mkdir()
    soundfile.write(tmp_path / "set/long.wav", np.concatenate(parts), 16000)
    places = {"first": (0, 0.5), "second": (0.5, 0.25), "beyond the end": (9, 1)}
    rows = (
        {"audio_filepath": "/elsewhere/long.wav", "offset": at, "duration": length, "text": text}
        for text, (at, length) in places.items()
    )
    (manifest := tmp_path / "set/manifest.json").write_text("\n".join(map(json.dumps, rows)))
    data = manifest if given_as == "data" else manifest.parent
    clips = list_clips(
        data, lambda: tmp_path / "scratch", manifest if given_as == "labels" else None
    )
    assert [clip.label for clip in clips] == ["first", "second"]
    for clip, part in zip(clips, parts, strict=True):
        np.testing.assert_allclose(read_clip(clip.path, 16000), part, atol=1e-4)


def test_an_accent_counts_the_same_however_it_is_composed():
    rate = ErrorRate(lambda *_: "déjà vu", by_words=False, labelled=True)
    sample = Sample("a", {}, unicodedata.normalize("NFD", "déjà vu"))
    assert rate.score([rate.observe(sample, {}, {})]) == 0


def test_scripts_without_spaces_are_known():
    assert lacks_spaces(["今日は晴れです", "OK"])
    assert lacks_spaces(["สวัสดีครับ"])
    assert not lacks_spaces(["안녕 하세요", "one"])


def test_columns_that_are_no_labels_are_left_alone(tmp_path):
    times, vectors = pa.array([10**18 + 1], pa.timestamp("ns")), [[0.5, 0.25]]
    texts = save_table(tmp_path / "set/a.parquet", text=["good"], seen=times, vector=vectors)
    Image.fromarray(noise()).save(texts.with_name("logo.png"))
    assert texts_and_labels(texts.parent, word_model(tmp_path)) == [("good", None)]
    image = encoded(lambda file: Image.fromarray(noise(8, 8)).save(file, "PNG"))
    images = save_table(tmp_path / "b.parquet", image=[image], image_id=[7], width=[8])
    assert [sample.label for sample in read_all(images, preprocess="raw")] == [None]
