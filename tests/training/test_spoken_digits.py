"""WAV files to snapshots."""

import io
import json
import shutil
import struct
import wave
import zipfile
from pathlib import Path

import numpy as np
import pytest
from scipy.io import wavfile
from scipy.signal import resample

import snn
from snn.cli import main
from snn.storage import file_digest, read_arrays
from snn.training.convert import read_spoken_digits, read_word
from snn.training.convert.audio import BANDS, PAUSE_FRAMES, WORD_FRAMES
from tests.training.published import glide, write_spoken_digits


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spectrogram(sound, rate=8000):
    wavfile.write("word.wav", rate, sound)
    return read_word("word.wav")


def write_pcm(path, sound, rate, width):
    """Written by the standard library, which can write 24 bits where SciPy cannot. 8 bits are unsigned."""
    integers = np.round(sound * (2 ** (8 * width - 1) - 1)).astype("<i8") + 128 * (width == 1)
    with wave.open(path, "wb") as file:
        file.setparams((sound.shape[1], width, rate, 0, "NONE", ""))
        file.writeframes(integers.reshape(-1, 1).view(np.uint8)[:, :width].tobytes())


@pytest.mark.parametrize("band", [2, 11, 21])
def test_a_tone_is_loudest_in_its_band_of_the_mel_scale(band):
    lowest, highest = 2595 * np.log10(1 + np.array([60, 3800]) / 700)
    hertz = 700 * (10 ** ((lowest + (highest - lowest) * (band + 1) / (BANDS + 1)) / 2595) - 1)
    frames = spectrogram(np.sin(2 * np.pi * hertz * np.arange(3200) / 8000))
    word, pause = frames[:-PAUSE_FRAMES], frames[-PAUSE_FRAMES:]
    assert word.shape == (21, BANDS) and (word.argmax(1) == band).all() and not pause.any()
    assert (word.mean(), word.std()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize(
    ("rate", "channels", "width"),
    [(8000, 1, 1), (11025, 1, 2), (16000, 2, 4), (44100, 2, 2), (48000, 2, 3), (96000, 6, 3), (22050, 1, "float")],
)
def test_a_word_reads_the_same_however_it_was_saved(rate, channels, width):
    sound = glide(300, 2500, seconds=0.32)
    saved = np.tile(resample(sound, round(0.32 * rate))[:, None], channels)
    if width == "float":
        wavfile.write("saved.wav", rate, saved.astype(np.float32))
    else:
        write_pcm("saved.wav", saved, rate, width)
    assert np.abs(read_word("saved.wav") - spectrogram(sound)).mean() < (0.1 if width == 1 else 0.01)


@pytest.mark.parametrize("seed", range(5))
def test_loudness_offset_balance_and_surrounding_silence_change_nothing(seed):
    rng = np.random.default_rng(seed)
    sound = glide(*rng.uniform(200, 3000, 2), seconds=rng.uniform(0.2, 0.5))
    sound = np.pad(sound - sound.mean(), 480)
    longer = np.pad(sound, 160 * rng.integers(0, 100, 2))
    balance = [(1, -1), (0, 1), (1, 0.3)][seed % 3]
    stereo = (longer[:, None] * balance + rng.normal()) * 10 ** rng.uniform(-30, 30)
    np.testing.assert_allclose(spectrogram(stereo), spectrogram(sound), atol=1e-4)


def test_a_word_is_found_in_a_noisy_recording_that_starts_with_a_click():
    sound = np.pad(glide(300, 2500, seconds=0.5), 12_000)
    sound += np.random.default_rng(0).normal(0, 0.01, len(sound))
    sound[400] = 1
    frames = spectrogram(sound)
    loud = frames[frames.max(1) > 2].argmax(1)
    assert len(frames) == WORD_FRAMES + PAUSE_FRAMES and loud[0] < 8 and loud[-1] > 17


def test_a_recording_that_is_longer_than_a_word_is_reported():
    with pytest.warns(UserWarning, match=r"word\.wav: only its loudest 640 ms"):
        spectrogram(np.tile(glide(300, 2500, seconds=0.5), 4))


@pytest.mark.filterwarnings("error")
def test_metadata_and_the_unknown_size_of_a_piped_recording_are_accepted():
    expected = spectrogram(glide(300, 2500).astype(np.float32))
    wav = Path("word.wav").read_bytes()
    body = wav[8:12] + b"bext" + struct.pack("<I", 4) + b"note" + wav[12:]
    size = wav.index(b"data") + 4
    unknown = b"\xff" * 4
    for saved in (
        b"RIFF" + struct.pack("<I", len(body)) + body,
        b"RIFF" + unknown + wav[8:size] + unknown + wav[size + 4 :],
    ):
        Path("saved.wav").write_bytes(saved)
        np.testing.assert_array_equal(read_word("saved.wav"), expected)


@pytest.mark.parametrize(
    ("sound", "rate", "message"),
    [
        (np.full((800, 2), 128, np.uint8), 8000, "is silent"),
        (np.zeros(0, np.int16), 8000, "too short"),
        (np.append(glide(300, 400), np.nan), 8000, "finite"),
        (glide(300, 400), 8, "sample rate"),
    ],
)
def test_a_recording_without_a_usable_sound_is_refused(sound, rate, message):
    with pytest.raises(snn.SnnError, match=rf"word\.wav.*{message}"):
        spectrogram(sound, rate)


def test_a_damaged_file_is_refused_by_name_or_read_as_finite_numbers():
    write_pcm("word.wav", glide(300, 2500, seconds=0.1)[:, None], 8000, 2)
    wav = Path("word.wav").read_bytes()
    mu_law = wav[:20] + b"\7" + wav[21:]
    for damaged in (b"", b"ID3 an MP3 file", mu_law, *(wav[:end] for end in (6, 20, 44, 45, 1000))):
        Path("word.wav").write_bytes(damaged)
        with pytest.raises(snn.SnnError, match=r"word\.wav is (truncated|damaged)"):
            read_word("word.wav")
    for position in range(44):
        for byte in (0, 3, 255):
            Path("word.wav").write_bytes(wav[:position] + bytes([byte]) + wav[position + 1 :])
            try:
                assert np.isfinite(read_word("word.wav")).all()
            except snn.SnnError as error:
                assert "word.wav" in str(error)


def test_a_folder_and_its_zip_file_give_the_same_snapshots_with_masks():
    folder = write_spoken_digits(Path("my words/recordings"))
    (folder / "0_ann_0.wav").rename(folder / "0_ann_0.WAV")
    (folder / "._0_ann_0.wav").write_bytes(b"macOS")
    archive = shutil.make_archive("words", "zip", "my words")
    main(["data", "spoken_digits", "my words", "--out-dir=from_folder"])
    main(["data", "spoken_digits", archive, "--out-dir=from_zip"])
    recorded = json.loads(Path("from_zip/provenance.json").read_text())["provenance"]["data"]
    assert recorded["source 1"] == {"file": "words.zip", "digest": file_digest(archive)}
    for split in ("train", "validation", "test"):
        assert file_digest(f"from_folder/{split}.npz") == recorded[split]["digest"]
    test = read_arrays("from_zip/test.npz")
    assert test["labels"].tolist() == [0] * 10 + [1] * 10
    assert len(set(test["valid"].sum(0))) > 1 and not test["features"][~test["valid"]].any()
    np.testing.assert_array_equal(test["features"][test["valid"][:, 0], 0], read_word(folder / "0_ann_0.WAV"))


def test_a_test_speaker_has_no_influence_on_the_other_splits():
    folder = write_spoken_digits(Path("words"))
    before = read_spoken_digits(folder, test_speaker="mary_jo")
    for file in folder.glob("*_mary_jo_*"):
        wavfile.write(file, 8000, glide(1000, 1000))
    after = read_spoken_digits(folder, test_speaker="mary_jo")
    assert (len(after["train"].labels), len(after["test"].labels)) == (20, 20)
    np.testing.assert_array_equal(after["train"].features, before["train"].features)
    assert (after["test"].features == after["test"].features[0]).all()


def test_a_refused_dataset_names_its_fault_and_writes_nothing(monkeypatch):
    def refuse(arguments, message):
        with pytest.raises(SystemExit, match=message):
            main(["data", *arguments.split(), "--out-dir=data"])
        assert not Path("data").exists()

    Path("words").mkdir()
    refuse("spoken_digits words", "found no .wav file")
    folder = write_spoken_digits(Path("words"))
    refuse("spoken_digits words words", "repeats a digit, speaker and take")
    refuse("spoken_digits words --test-speaker bo", r"one of \['ann', 'mary_jo'\]; got 'bo'")
    refuse("digits --test-speaker ann", "is for spoken_digits")
    refuse("spoken_digits words/0_ann_0.wav", "not a zip file")
    shutil.copy(folder / "0_ann_0.wav", folder / "zero.wav")
    refuse("spoken_digits words", r"zero\.wav: expected the name")
    monkeypatch.setenv("SNN_MAX_GIB", "1e-5")
    refuse("spoken_digits words", "past the limit")


def test_a_real_word_reads_the_same_from_a_stereo_studio_file(real_data):
    with zipfile.ZipFile(real_data / "spoken_digits.zip") as archive:
        rate, sound = wavfile.read(io.BytesIO(archive.read("recordings/7_jackson_32.wav")))
    write_pcm("studio.wav", resample(sound / 2**16, 6 * len(sound))[:, None] * [1, 0.5], 6 * rate, 3)
    assert np.abs(read_word("studio.wav") - spectrogram(sound)).mean() < 0.02
