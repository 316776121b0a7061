"""The data that the tools get, and the scores on the rest of it."""

import csv
import math
import shutil
from collections import namedtuple

import jiwer
import numpy as np
from tokenizers import Tokenizer

from benchmarks.peers.workloads import ROOT

_DATA = ROOT.parent / "shared" / "data"
_WINDOW, _SCORED_WINDOWS, _TIMED_TOKENS = 256, 48, 128

Clip = namedtuple("Clip", "sound features")


def windows(model, text):
    tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode(text.read_text()).ids
    return np.reshape(tokens[: len(tokens) // _WINDOW * _WINDOW], (-1, _WINDOW))


plain = jiwer.Compose(
    [jiwer.ToLowerCase(), jiwer.SubstituteRegexes({"-": " "}), jiwer.RemovePunctuation()]
)


def halve_clips(given):
    """Copy LJ Speech's even clips into this folder, and return the odd ones with their texts."""
    clips = _DATA / "speech" / "ljspeech"
    lines = (clips / "transcripts.tsv").read_text().splitlines()[1:]
    rows = list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
    given.mkdir(exist_ok=True)
    for name, _ in rows[::2]:
        shutil.copyfile(clips / name, given / name)
    (given / "transcripts.tsv").write_text("\n".join(["file\ttext", *lines[::2]]))
    return [(clips / name, text) for name, text in rows[1::2]]


class Text:
    """The two halves of WikiText-2's validation text."""

    threshold = 3

    def __init__(self, model, folder):
        lines = (_DATA / "text" / "wikitext2-valid.txt").read_text().splitlines(keepends=True)
        self.given, unseen = folder / "given.txt", folder / "unseen.txt"
        self.given.write_text("".join(lines[: len(lines) // 2]))
        unseen.write_text("".join(lines[len(lines) // 2 :]))
        every = windows(model, unseen)
        self._scored = every[:: len(every) // _SCORED_WINDOWS][:_SCORED_WINDOWS].tolist()
        self.request = self._scored[0][:_TIMED_TOKENS], _TIMED_TOKENS

    def losses(self, model):
        """For each window: the sum of its surprise, and its tokens."""
        found = []
        for tokens in self._scored:
            rows = zip(model.logits(tokens[:-1]), tokens[1:], strict=True)
            shares = (np.exp(e[token] - e.max()) / np.exp(e - e.max()).sum() for e, token in rows)
            found.append([-sum(map(math.log, shares)), _WINDOW - 1])
        return found

    @staticmethod
    def rise(before, after):
        """Of the perplexity in percent, from the mean losses."""
        return 100 * np.expm1(after - before)


class Speech:
    """The even and the odd clips of LJ Speech."""

    threshold = 1

    def __init__(self, model, folder):
        import soundfile
        from scipy.signal import resample_poly
        from transformers import WhisperFeatureExtractor

        self.given = folder / "given"
        extract, self._scored = WhisperFeatureExtractor.from_pretrained(model), []

        def clip_of(sound):
            return Clip(sound, np.array(extract(sound, sampling_rate=16000).input_features))

        for file, text in halve_clips(self.given):
            sound, rate = soundfile.read(file, dtype="float32")
            self._scored.append((clip_of(resample_poly(sound, 16000, rate)), text))
        self.clips = [clip for clip, _ in self._scored]
        self.full_window = clip_of(
            np.concatenate([clip.sound for clip in self.clips])[: 30 * 16000]
        )
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        lengths = [len(self._tokenizer.encode(text).ids) for _, text in self._scored]
        self.request = self.clips[0].features, int(np.median(lengths))

    def losses(self, model):
        """For each clip: its word errors, and its words."""
        found = []
        for clip, text in self._scored:
            heard, words = (
                plain(self._tokenizer.decode(model.heard(clip))),
                len(plain(text).split()),
            )
            found.append([jiwer.wer(plain(text), heard) * words, words])
        return found

    @staticmethod
    def rise(before, after):
        """Of the word error rate, in points."""
        return 100 * (after - before)
