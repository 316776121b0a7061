import numpy as np
import soundfile

import narrowgauge

SHORT = {"max_length": 32, "prompt_length": 16, "reply_length": 4}
SMALLEST = {"objective": "size", "isolate": False, "progress": False, "timing_iterations": 1}


def prose(words=2400, seed=0):
    """Made of the same words, whatever the seed."""
    syllables = [a + b for a in "bdfgklmnprst" for b in "aeiou"]
    lexicon = ["".join(each) for each in np.random.default_rng(0).choice(syllables, (150, 2))]
    return " ".join(np.random.default_rng(seed).choice(lexicon, words))


def write_clips(folder, count, seed=0):
    random, time = np.random.default_rng(seed), np.arange(16000) / 16000
    for number in range(count):
        tones = np.sin(2 * np.pi * random.uniform(80, 4000, (3, 1)) * time).mean(axis=0)
        soundfile.write(folder / f"{number:02}.wav", tones * random.uniform(0.1, 0.9), 16000)
    return folder


def smallest(model, data, output, **options):
    """Size, unlike speed, does not depend on a clock."""
    lengths = {"reply_length": 4} if (model / "preprocessor_config.json").exists() else SHORT
    return narrowgauge.calibrate(model, data, output=output, **(SMALLEST | lengths | options))


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {each.relative_to(folder).as_posix(): each.read_bytes() for each in files}
