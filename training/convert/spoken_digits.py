"""The Free Spoken Digit Dataset, and any recordings that are named as its files are."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from snn.errors import SnnError
from snn.storage import check_size
from snn.storage.files import PathLike
from snn.training.convert import audio
from snn.training.convert.folders import sample_files
from snn.training.convert.splits import PaddedSequences, Splits

_NAME = re.compile(r"([0-9])_(.+)_([0-9]+)")
_TEST_TAKES = range(5)


class _Recording(NamedTuple):
    digit: int
    speaker: str
    take: int


def read_spoken_digits(*sources: PathLike, test_speaker: str | None = None) -> Splits:
    """Spectrograms from folders or zip files of `<digit>_<speaker>_<take>.wav`.

    Takes 0 to 4 are the test split, as the dataset's authors (Jackson et al.) define it. Given a `test_speaker`, it is
    all of that speaker's recordings instead.
    """
    steps = audio.WORD_FRAMES + audio.PAUSE_FRAMES
    words: dict[_Recording, np.ndarray] = {}
    for source in map(Path, sources):
        for path, wav in sample_files(source, ".wav"):
            where = str(path) if source.is_dir() else f"{path} in {source}"
            if not (name := _NAME.fullmatch(path.stem)):
                raise SnnError(f"{where}: expected the name <digit>_<speaker>_<take>.wav, as in 7_jackson_32.wav")
            if (recording := _Recording(int(name[1]), name[2], int(name[3]))) in words:
                raise SnnError(f"{where} repeats a digit, speaker and take; give one copy of each recording")
            check_size(f"the spectrograms of {source}", (len(words) + 1) * steps * audio.BANDS * 4)
            words[recording] = audio.word_spectrogram(wav, where)
    if not words:
        raise SnnError(f"found no .wav file in {', '.join(map(str, sources))}")

    speakers = sorted({recording.speaker for recording in words})
    if test_speaker is not None and test_speaker not in speakers:
        raise SnnError(f"the test speaker must be one of {speakers}; got {test_speaker!r}")
    splits: dict[str, list[_Recording]] = {}
    for recording in sorted(words):
        tested = recording.take in _TEST_TAKES if test_speaker is None else recording.speaker == test_speaker
        splits.setdefault("test" if tested else "train", []).append(recording)
    return {
        split: PaddedSequences.of(np.array([r.digit for r in members], np.int64), [words[r] for r in members], steps)
        for split, members in splits.items()
    }
