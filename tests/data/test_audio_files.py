"""Whole, cut and long audio files."""

import gc
import io

import numpy as np
import pytest
import soundfile
import soxr

from narrowgauge.data import audio_parts
from narrowgauge.data.audio import Clip, read_clip
from narrowgauge.data.audio_features import Waveform
from narrowgauge.data.corpus import clip_corpus
from narrowgauge.data.decoding import Decoding
from narrowgauge.errors import DataError
from tests.data.support import port, read_all

RATE = 16000
FORMATS = [
    *(("WAV", "PCM_16"), ("WAVEX", "FLOAT"), ("RF64", "PCM_16"), ("W64", "PCM_16")),
    *(("AIFF", "PCM_16"), ("AIFF", "FLOAT"), ("CAF", "PCM_16"), ("AU", "PCM_16")),
    *(("NIST", "PCM_16"), ("FLAC", "PCM_16"), ("OGG", "VORBIS"), ("OGG", "OPUS")),
    ("MP3", "MPEG_LAYER_III"),
]
ID3_V1 = b"TAG" + b"\xff" * 125
# Its content looks like the header of a frame, as that of a cover image may.
ID3_V2 = b"ID3\x03\0\0\0\0\x01\0" + b"\0" * 124 + b"\xff\xfb\x90\0"


def sound(seconds=6):
    """Noise and then a tone, so that a variable bit rate starts high and ends low."""
    samples = 0.4 * np.sin(2 * np.pi * 220 * np.arange(round(seconds * RATE)) / RATE)
    samples[: RATE // 2] = np.random.default_rng(0).uniform(-0.5, 0.5, RATE // 2)
    return samples


def encoded(format, subtype=None, seconds=6, comment=None):
    content = io.BytesIO()
    with soundfile.SoundFile(content, "w", RATE, 1, subtype, format=format) as file:
        if comment:
            file.comment = comment
        file.write(sound(seconds))
    return content.getvalue()


def without_xing_frame(mp3):
    return mp3[mp3.index(mp3[:2], mp3.index(b"LAME")) :]


@pytest.fixture
def decoded(tmp_path):
    def decode(content):
        (tmp_path / "clip").write_bytes(content)
        return read_clip(tmp_path / "clip", RATE)

    return decode


@pytest.mark.parametrize(("format", "subtype"), FORMATS)
def test_a_file_decodes_as_it_does_in_one_read(decoded, format, subtype):
    content = encoded(format, subtype, seconds=12)
    np.testing.assert_allclose(decoded(content), soundfile.read(io.BytesIO(content))[0], atol=1e-6)


@pytest.mark.parametrize(("format", "subtype"), FORMATS)
def test_a_file_that_is_cut_short_is_refused(decoded, format, subtype):
    content = encoded(format, subtype)
    for size in (len(content) * 3 // 4, len(content) - 10):
        with pytest.raises(DataError, match=r"cut short|damaged"):
            decoded(content[:size])


@pytest.mark.parametrize(("format", "mark"), [("OGG", b"OggS"), ("FLAC", b"\xff\xf8")])
def test_a_cut_between_two_frames_is_noticed(decoded, format, mark):
    content = encoded(format)
    with pytest.raises(DataError, match="cut short"):
        decoded(content[: content.rindex(mark)])


def test_a_cut_is_noticed_behind_a_long_tag(decoded):
    with pytest.raises(DataError, match="cut short"):
        decoded(encoded("WAV", comment="so " * 680)[:-100])


@pytest.mark.parametrize("format", ["MP3", "FLAC"])
def test_tags_change_nothing(decoded, format):
    content = encoded(format)
    np.testing.assert_array_equal(decoded(ID3_V2 + content + ID3_V1), decoded(content))


@pytest.mark.parametrize("tags", [(b"", b""), (ID3_V2, ID3_V1)])
def test_an_mp3_without_a_xing_frame_is_read_to_its_end(decoded, tags):
    whole = encoded("MP3")
    bare = without_xing_frame(whole)
    assert soundfile.info(io.BytesIO(bare)).frames < 5 * RATE  # libsndfile's estimate
    expected, codec_delay = decoded(whole), 1105
    heard = decoded(bare.join(tags))[codec_delay:][: len(expected)]
    np.testing.assert_allclose(heard, expected, atol=1e-5)
    with pytest.raises(DataError, match="cut short"):
        decoded(bare[:-10])


def test_joined_files_are_not_taken_for_their_first_part(decoded):
    assert len(decoded(2 * (encoded("MP3") + ID3_V1))) >= 12 * RATE
    with pytest.raises(DataError, match="several Ogg files"):
        decoded(encoded("OGG") + encoded("OGG"))


def test_a_flac_file_that_was_written_to_a_pipe_is_whole(decoded):
    content = encoded("FLAC")
    assert len(decoded(content[:22] + bytes(4) + content[26:])) == 6 * RATE


@pytest.fixture
def frames_read(monkeypatch):
    """The length of each block that is decoded."""
    lengths, read = [], soundfile.SoundFile.read

    def counted(*arguments, **options):
        lengths.append(len(block := read(*arguments, **options)))
        return block

    monkeypatch.setattr(soundfile.SoundFile, "read", counted)
    return lengths


def corpus_of(file, features, transcript=None):
    return clip_corpus([Clip(file, file.name, transcript)], features, Decoding((1,)))


@pytest.mark.parametrize("format", ["WAV", "MP3"])
def test_the_parts_of_a_recording_share_one_decoding(tmp_path, frames_read, format):
    (file := tmp_path / "clip").write_bytes(encoded(format, seconds=20))
    expected = soxr.resample(soundfile.read(file, dtype="float32")[0], RATE, 8000).reshape(20, -1)
    corpus = corpus_of(file, Waveform(rate=8000, length=8000))
    frames_read.clear()
    for number in np.random.default_rng(0).permutation(20):
        heard = corpus.passages[number].source.read()
        np.testing.assert_allclose(heard, expected[number], atol=1e-5)
    assert sum(frames_read) == 20 * RATE
    assert max(frames_read) < 5 * RATE
    del corpus
    gc.collect()
    assert not audio_parts._cache().slots


def test_parts_are_right_when_the_scratch_file_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(audio_parts, "CACHE_LIMIT", 10 * RATE)
    audio_parts.forget_parts()
    (file := tmp_path / "clip").write_bytes(encoded("WAV", "FLOAT"))
    corpus = corpus_of(file, Waveform(rate=RATE, length=RATE))
    heard = np.concatenate([passage.source.read() for passage in corpus.passages])
    np.testing.assert_allclose(heard, sound(), atol=1e-6)


def test_only_the_start_is_decoded_for_a_model_of_fixed_length(tmp_path, frames_read):
    (tmp_path / "a.wav").write_bytes(encoded("WAV", seconds=60))
    read_all(tmp_path, [port(1, RATE)], preprocess=f"rate={RATE}")
    assert sum(frames_read) < 70 * RATE  # once to check it, and then its start


def test_an_encoder_of_open_length_gets_at_most_64_seconds(tmp_path):
    soundfile.write(file := tmp_path / "a.wav", sound(10), 1000)
    corpus = corpus_of(file, Waveform(rate=1000))
    assert [len(passage.source.read()) for passage in corpus.passages] == [64_000, 64_000, 32_000]
    (skipped,) = corpus_of(file, Waveform(rate=1000), "so it is").skipped
    assert skipped.name == "a.wav"
    assert "64 s" in skipped.reason
