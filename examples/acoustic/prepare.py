"""Make train.npz, valid.npz and test.npz from the recordings folder of the Free Spoken Digit Dataset."""

import argparse
import wave
from pathlib import Path

import numpy as np

RATE = 8000
FRAME = 256
FRAMES = 32
BANDS = 24


def mel_filters() -> np.ndarray:
    edges = np.geomspace(700 + 60, 700 + RATE / 2, BANDS + 2) - 700
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    return np.array([np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)])


FILTERS = mel_filters()


def spectrogram(sound: np.ndarray) -> np.ndarray:
    """The model's input: a second of sound as bands by frames, in decibels below its loudest."""
    sound = np.pad(sound[:RATE].astype(float), (0, max(0, RATE - len(sound))))
    frames = sound[np.linspace(0, RATE - FRAME, FRAMES, dtype=int)[:, None] + np.arange(FRAME)]
    power = FILTERS @ np.abs(np.fft.rfft(frames * np.hanning(FRAME))).T ** 2
    return 10 * np.log10(np.maximum(power / max(power.max(), 1), 1e-6))


def read(path: Path) -> np.ndarray:
    with wave.open(str(path)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            raise ValueError(f"{path} is not 16-bit mono at 8 kHz")
        return np.frombuffer(file.readframes(RATE), "<i2")


def prepare(recordings: Path, out: Path) -> None:
    parts = {"train": [], "valid": [], "test": []}
    for path in sorted(recordings.glob("[0-9]_*_*.wav")):
        digit, speaker, take = path.stem.split("_")
        # The test takes are the publisher's.
        part = "test" if int(take) < 5 else "valid" if int(take) < 10 else "train"
        parts[part].append((spectrogram(read(path)), int(digit), speaker))
    if not all(parts.values()):
        raise ValueError(f"{recordings} lacks files such as 7_jackson_32.wav; name the download's recordings folder")
    for name, rows in parts.items():
        x, y, speakers = (np.array(column) for column in zip(*rows, strict=True))
        np.savez_compressed(out / f"{name}.npz", x=x.astype(np.float16), y=y, device=speakers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="the folder that holds 0_george_0.wav")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    try:
        prepare(arguments.recordings, arguments.out)
    except (OSError, EOFError, ValueError, wave.Error) as error:
        parser.error(str(error))
