"""Decoding clips, finding their labels, and feeding them to a model."""

import json

import jiwer
import numpy as np
import onnx
import onnx.parser
import pytest
import soundfile

import narrowgauge
from narrowgauge.data.audio import is_audio, list_clips, read_clip
from narrowgauge.errors import DataError, OptionError
from tests.data.support import port, read_all, save_images, word_model
from tests.support.opening import open_samples

WAVEFORM = [port(None, None)]
SAID = {"a": 'Well, he said "no"; twice', "b": "42 is it", "c": "naïve"}


def tone(seconds=0.1, rate=16000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def save_clips(folder, *names):
    """Each is longer and higher than the last."""
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name, tone(0.1 + index / 100, hertz=300 + 50 * index), 16000)
    return folder


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def labels_of(path, *arguments):
    return {clip.name: clip.label for clip in list_clips(path, None, *arguments)}


def opened(data, ports=WAVEFORM, **options):
    return open_samples(data, ports, None, **{"preprocess": "rate=16000", **options})


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "tolerance"),
    [
        ("a.wav", "PCM_U8", 8000, 2e-2),
        ("a.WAV", "PCM_16", 16000, 1e-4),
        ("a.wav", "PCM_24", 44100, 1e-4),
        ("a.wav", "PCM_32", 48000, 1e-4),
        ("a.wav", "DOUBLE", 22050, 1e-4),
        ("a.wav", "ULAW", 8000, 2e-2),
        ("a.flac", "PCM_24", 96000, 1e-4),
    ],
)
def test_any_rate_and_sample_type_gives_the_same_mono_sound(
    tmp_path, name, subtype, rate, tolerance
):
    stereo = tone(rate=rate)[:, None] * [1.5, 0.5]
    soundfile.write(tmp_path / name, stereo, rate, subtype)
    found = read_clip(tmp_path / name, 16000)
    assert (found.dtype, found.shape) == (np.float32, (1600,))
    np.testing.assert_allclose(found[200:-200], tone()[200:-200], atol=tolerance)


def test_a_wav_file_that_was_written_to_a_pipe_is_whole(tmp_path):
    file = save_clips(tmp_path, "a.wav") / "a.wav"
    content = file.read_bytes()
    file.write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    assert len(read_clip(file, 16000)) == 1600


def test_bad_files_are_skipped_with_their_reasons(tmp_path):
    save_clips(tmp_path, "good.wav", "half.wav", "half.flac")
    for file in tmp_path.glob("half.*"):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    write(tmp_path, {"empty.wav": "", "page.wav": "<html>" * 20, "._good.wav": "litter"})
    soundfile.write(tmp_path / "nan.wav", tone() * np.nan, 16000, "FLOAT")
    soundfile.write(tmp_path / "none.wav", tone(0), 16000)
    soundfile.write(tmp_path / "click.wav", tone(0.01), 16000)
    soundfile.write(tmp_path / "long.wav", np.zeros(4000), 1)
    with opened(tmp_path) as samples:
        assert [each.name for each in samples.sample_files] == ["good.wav"]
        reasons = {each.name: each.reason for each in samples.skipped}
    expected = {"click.wav": "25 ms", "empty.wav": "empty", "half.wav": "cut short"}
    expected |= {"half.flac": "damaged", "page.wav": "damaged", "nan.wav": "NaN"}
    expected |= {"none.wav": "no sound", "long.wav": "60 minutes"}
    assert reasons.keys() == expected.keys()
    assert all(expected[name] in reason for name, reason in reasons.items()), reasons
    with pytest.raises(DataError, match=r"Cannot read .*nan\.wav: it holds NaN"):
        read_clip(tmp_path / "nan.wav", 16000)


def rows(form, header=""):
    return header + "".join(
        form.format(name=name, text=text, quoted=text.replace('"', '""'), json=json.dumps(text))
        + "\n"
        for name, text in SAID.items()
    )


TABLES = {
    "transcripts.tsv": rows("wavs/{name}.wav\t{text}", "file\ttext\n"),
    "metadata.jsonl": rows('{{"file_name": "wavs/{name}.wav", "transcription": {json}}}'),
    "manifest.json": rows('{{"audio_filepath": "/x/{name}.wav", "duration": 1.5, "text": {json}}}'),
    "dev.csv": rows('7,wavs\\{name}.wav,"{quoted}"', "client_id,path,sentence\n"),
    "metadata.csv": rows("{name}|{text}|{text}").replace("|42 is it|", "|XLII is it|"),
    "19-198.trans.txt": rows("{name} {text}"),
}


@pytest.mark.parametrize("table", TABLES)
def test_a_table_is_found_or_given_as_data_or_as_labels(tmp_path, table):
    save_clips(tmp_path, *(f"wavs/{name}.wav" for name in SAID))
    write(tmp_path, {table: TABLES[table], "README.txt": "Recorded at home."})
    expected = {f"{name}.wav": text for name, text in SAID.items()}
    assert is_audio(tmp_path / table)
    assert labels_of(tmp_path) == expected
    assert labels_of(tmp_path / table) == expected
    assert labels_of(tmp_path / "wavs", tmp_path / table) == expected
    assert labels_of(tmp_path / table, "none") == dict.fromkeys(expected)


def test_each_folder_may_have_its_own_table(tmp_path):
    save_clips(tmp_path, "test/1.wav", "train/1.wav")
    write(
        tmp_path,
        {f"{s}/metadata.csv": f"file_name,text\n1.wav,{s} it\n" for s in ("test", "train")},
    )
    assert labels_of(tmp_path) == {"test/1.wav": "test it", "train/1.wav": "train it"}


def test_a_text_file_for_each_clip(tmp_path):
    save_clips(tmp_path, "one/a.wav", "one/b.2.flac", "two/a.wav", "two/b.2.flac")
    texts = {"a.txt": "first\nline\n", "b.2.txt": "\ufeffsecond"}
    write(tmp_path / "one", texts)
    expected = {"a.wav": "first line", "b.2.flac": "second"}
    assert labels_of(tmp_path / "one") == labels_of(tmp_path / "two", tmp_path / "one") == expected
    assert labels_of(tmp_path / "one/a.wav") == {"a.wav": "first line"}


def test_class_folders_are_numbered_by_the_model_or_a_class_list(tmp_path):
    data = save_clips(tmp_path / "data", "no/1.wav", "yes/1.wav")
    write(data, {"testing_list.txt": "no/1.wav\n"})
    write(tmp_path, {"config.json": '{"id2label": {"0": "yes", "1": "no"}}', "list": "up\nno\nyes"})
    assert labels_of(data) == {"no/1.wav": "no", "yes/1.wav": "yes"}
    for labels, expected in ((None, [1, 0]), (tmp_path / "list", [1, 2])):
        found = read_all(data, WAVEFORM, word_model(tmp_path), preprocess="wav2vec2", labels=labels)
        assert [each.label for each in found] == expected


@pytest.mark.parametrize("data", ["", "transcripts.tsv"])
def test_missing_clips_and_labels_are_named(tmp_path, caplog, data):
    save_clips(tmp_path, "a.wav", "blank.wav", "unlisted.wav")
    write(tmp_path, {"transcripts.tsv": "file\ttext\na.wav\tso\nblank.wav\t\ngone.wav\tit\n"})
    assert labels_of(tmp_path / data) == {"a.wav": "so"}
    assert "gone.wav (labelled, but no clip)" in caplog.text
    assert "blank.wav (no label)" in caplog.text
    assert ("unlisted.wav (no label)" in caplog.text) == (not data)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"metadata.csv": "file_name,text\nz.wav,so\n"}, "labels none of the clips"),
        ({"metadata.csv": "file_name,text\na.wav,\n"}, "all empty"),
        ({"1.trans.txt": "\n"}, "is empty"),
        ({"x.csv": "a.wav,so\n", "y.csv": "a.wav,it\n"}, "several tables of clips: x.csv, y.csv"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, files, message):
    write(save_clips(tmp_path, "a.wav"), files)
    with pytest.raises(DataError, match=message):
        labels_of(tmp_path)


def test_other_data_is_not_taken_for_audio(tmp_path):
    write(tmp_path, {"notes.txt": "play intro.wav twice\ngood\nbad\n" + "very " * 100})
    assert not is_audio(tmp_path / "notes.txt")
    assert not is_audio(tmp_path)
    write(tmp_path, {"said.tsv": "file\ttext\na.wav\tgood\n"})
    tokens = [port(None, None, name="input_ids", dtype="int64")]
    (said,) = read_all(tmp_path / "said.tsv", tokens, word_model(tmp_path), label_column="none")
    assert said.details["text"] == "good"
    images = save_clips(save_images(tmp_path / "images", "a.png", "b.png"), "shutter.wav")
    assert len(read_all(images, preprocess="raw")) == 2
    album = save_clips(save_images(tmp_path / "album", "cover.png"), "a.wav", "b.wav")
    assert len(read_all(album, WAVEFORM, preprocess="wav2vec2")) == 2


@pytest.mark.parametrize(
    ("preprocess", "shape", "expected"),
    [
        ("rate=8000", (None, None), (1, 800)),
        ("wav2vec2", (1, 1, None), (1, 1, 1600)),
        ("wav2vec2", (1, 999, 1), (1, 999, 1)),
        ("wav2vec2", (999,), (999,)),
        ("wav2vec2", (4, 999), (1, 999)),
        ("whisper", (None, None, None), (1, 80, 3000)),
        ("whisper", (1, 200, 80), (1, 200, 80)),
        ("ast", (None, None, None), (1, 1024, 128)),
        ("ast", (None, 1, 128, 128), (1, 1, 128, 128)),
    ],
)
def test_features_take_the_shape_of_the_input(tmp_path, preprocess, shape, expected):
    (sample,) = read_all(save_clips(tmp_path, "a.wav"), [port(*shape)], preprocess=preprocess)
    assert sample.inputs["x"].shape == expected


def test_a_fixed_length_pads_and_cuts_with_a_warning_and_a_mask(tmp_path, caplog):
    ports = [port(1, 1700, name="attention_mask", dtype="int64"), port(1, 1700)]
    short, long = read_all(save_clips(tmp_path, "a.wav", "b.wav"), ports, preprocess="wav2vec2")
    assert [each.inputs["attention_mask"].sum() for each in (short, long)] == [1600, 1700]
    assert not short.inputs["x"][0, 1600:].any()
    assert short.inputs["x"][0, :1600].std() == pytest.approx(1, abs=1e-3)
    assert "1 of 2 clips are cut at the end: b.wav" in caplog.text
    assert "1 of 2 clips are padded" in caplog.text


@pytest.mark.parametrize(
    ("ports", "options", "message"),
    [
        (WAVEFORM, {}, "no preprocessor_config.json lies beside the model"),
        (WAVEFORM, {"preprocess": "imagenet"}, "imagenet does not apply"),
        (WAVEFORM, {"preprocess": "rate=16"}, "in Hz"),
        (WAVEFORM, {"preprocess": "whisper"}, "gives 80 mel bands, but"),
        ([port(1, 128, 3000)], {"preprocess": "whisper"}, "gives 80 mel bands, but"),
        ([port(1, 3, 8, 8)], {"preprocess": "wav2vec2"}, "gives plain samples, but"),
        ([*WAVEFORM, port(1, name="length", dtype="int64")], {}, "takes x .*, length int64"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, ports, options, message):
    with pytest.raises((DataError, OptionError), match=message):
        read_all(save_clips(tmp_path, "a.wav"), ports, tmp_path / "m.onnx", **options)


def test_copies_and_folders_are_groups_and_the_digest_follows_the_sound(tmp_path):
    save_clips(tmp_path, "ann/1.wav", "ann/2.wav", "bob/1.wav")
    (tmp_path / "cy").mkdir()
    soundfile.write(tmp_path / "cy/1.flac", *soundfile.read(tmp_path / "bob/1.wav", dtype="int16"))
    with opened(tmp_path, labels="none") as samples:
        one, two, three, copy = samples.groups()
        assert one != two != three == copy
        before = samples.digest()
    with opened(tmp_path, labels="none", group_by="folder") as samples:
        one, two, three, copy = samples.groups()
        assert one == two != three == copy
        assert samples.digest() == before
    soundfile.write(tmp_path / "ann/2.wav", tone(), 16000)
    with opened(tmp_path, labels="none") as samples:
        assert samples.digest() != before


LETTERS = ["<pad>", "|", "A", "B"]
LEVELS = np.arange(4) / 4
FRAME = 400


@pytest.fixture
def ctc_model(tmp_path):
    """Each frame's letter is the level that its samples are nearest to."""
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 18]>
        ctc (float[b, n] input_values, int64[b, n] attention_mask) => (float[b, t, 4] logits)
        <int64[3] shape = {0, -1, 400}> {
            mask = Cast<to = 1>(attention_mask)
            heard = Mul(input_values, mask)
            frames = Reshape(heard, shape)
            product = MatMul(frames, weight)
            logits = Add(product, bias)
        }"""
    )
    arrays = {"weight": np.tile(200 * LEVELS / FRAME, (FRAME, 1)), "bias": -100 * LEVELS**2}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(each.astype(np.float32), name) for name, each in arrays.items()
    )
    extractor = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "do_normalize": False}
    settings = {
        "processor_config.json": {"feature_extractor": extractor | {"sampling_rate": 16000}},
        "config.json": {"architectures": ["Wav2Vec2ForCTC"]},
        "vocab.json": LETTERS,
    }
    write(tmp_path / "model", {name: json.dumps(each) for name, each in settings.items()})
    onnx.save(model, tmp_path / "model/model.onnx")
    return tmp_path / "model/model.onnx"


def test_the_commands_take_a_folder_of_speech_with_no_further_option(tmp_path, ctc_model):
    said, meant = ["AB A", "B", "BA AB B", "AA"], ["AB A", "A", "BA B", "AA"]
    data = tmp_path / "speech"
    write(data, {f"{index}.txt": text.lower() + "." for index, text in enumerate(meant)})
    for index, text in enumerate(said):
        classes = [n for letter in text.replace(" ", "|") for n in (LETTERS.index(letter), 0)]
        soundfile.write(data / f"{index}.flac", LEVELS[classes].repeat(3 * FRAME), 48000)
    scores = narrowgauge.evaluate(ctc_model, data, threads=1).runs[0].metrics
    assert scores["wer"] == pytest.approx(100 * jiwer.wer(meant, said))
    narrowgauge.run(ctc_model, data, output=tmp_path / "out.npz", threads=1)
    with np.load(tmp_path / "out.npz") as saved:
        assert [each.shape[1] for each in saved.values()] == [2 * len(text) for text in said]
    narrowgauge.compare(ctc_model, ctc_model, data, threads=1)


def test_a_folder_with_one_model_comes_out_as_a_folder(tmp_path, ctc_model):
    data, folder = tmp_path / "speech", ctc_model.parent
    data.mkdir()
    for index in range(4):
        soundfile.write(data / f"{index}.wav", np.roll(LEVELS, index).repeat(FRAME), 16000)
    result = narrowgauge.calibrate(folder, data, search=False, output=tmp_path / "fast")
    again = narrowgauge.apply(folder, tmp_path / "fast.plan.json", tmp_path / "again").output
    assert result.output == tmp_path / "fast/model.onnx"
    assert again.read_bytes() == result.output.read_bytes() != ctc_model.read_bytes()
    for place in (result.output.parent, again.parent):
        assert {each.name for each in place.iterdir()} == {each.name for each in folder.iterdir()}
    assert narrowgauge.compare(folder, tmp_path / "fast", data, threads=1).metric == "cer"
    single = narrowgauge.calibrate(folder, data, search=False, output=tmp_path / "one.onnx")
    assert single.output.read_bytes() == again.read_bytes()


def test_a_clip_is_not_cut_away_from_its_transcript(tmp_path):
    write(save_clips(tmp_path, "a.wav", "b.wav"), {"a.txt": "so it is", "b.txt": "and it was"})
    with opened(tmp_path, [port(1, 1700)], outputs=[port(1, 5, 30)]) as samples:
        assert samples.labels == ["so it is"]
        (skipped,) = samples.skipped
    assert skipped.name == "b.wav"
    assert "--labels none" in skipped.reason
    with opened(tmp_path, [port(1, 1700)], outputs=[port(1, 2)]) as classified:
        assert len(classified) == 2


def test_a_long_clip_is_skipped_by_name_unless_the_length_is_fixed(tmp_path):
    for seconds in (60, 65):
        soundfile.write(tmp_path / f"{seconds}.wav", tone(seconds, 1000, 100), 1000)
    with opened(tmp_path, preprocess="rate=1000") as samples:
        assert samples.load(0).inputs["x"].shape == (1, 60_000)
        (skipped,) = samples.skipped
    assert skipped.name == "65.wav"
    assert "64 s" in skipped.reason
    with opened(tmp_path, preprocess="rate=1000", shapes={"x": (1, 100_000)}) as samples:
        assert len(samples) == 2
