"""Clips and images become samples, and files that cannot are named and skipped."""

import pickle
import struct
import sys
import tracemalloc
import wave
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from PIL import Image

from tierfed.data.lazy import blocks
from tierfed.data.media import cache, open_media, usual_rate
from tierfed.data.media.images import ImageDecoder
from tierfed.errors import UsageError
from tierfed.schema import Schema

NOISE = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)


def schema(*shape, **keys):
    return Schema(task="classification", input=shape, outputs=2, **keys)


def sample(file, *shape, **keys):
    return open_media([file], schema(*shape, **keys)).x[0]


def write_wav(path, frames, rate=8000):
    frames = np.asarray(frames, "<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1 if frames.ndim == 1 else frames.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(frames.tobytes())
    return path


def save(image, path, **options):
    image.save(path, **options)
    return path


def tone(hertz, rate, length):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(length) / rate)


def test_a_clip_is_scaled_and_then_cut_or_padded_at_its_end(tmp_path):
    file = write_wav(tmp_path / "a.wav", [-32768, 16384, 8192])
    assert sample(file, 2).tolist() == [-1, 0.5]
    assert sample(file, 1, 5).tolist() == [[-1, 0.5, 0.25, 0, 0]]


def test_channels_are_mixed_kept_or_doubled(tmp_path):
    stereo = write_wav(tmp_path / "stereo.wav", [[16384, 0], [8192, -8192], [0, 0]])
    assert sample(stereo, 1, 3).tolist() == [[0.25, 0, 0]]
    assert sample(stereo, 2, 3).tolist() == [[0.5, 0.25, 0], [0, -0.25, 0]]
    assert sample(stereo, 3, 2, channels_last=True).tolist() == [[0.5, 0], [0.25, -0.25], [0, 0]]
    assert sample(write_wav(tmp_path / "mono.wav", [16384]), 2, 1).tolist() == [[0.5], [0.5]]
    with pytest.raises(UsageError, match="takes 13 channels, and it has 2"):
        sample(stereo, 13, 100)


@pytest.mark.parametrize(("suffix", "rate"), [("wav", 44100), ("flac", 48000), ("aiff", 4000)])
def test_resampling_keeps_a_tone_and_drops_what_would_alias(tmp_path, suffix, rate):
    sound = tone(440, rate, rate)
    if rate > 8000:
        sound += tone(7000, rate, rate)
    soundfile.write(tmp_path / f"a.{suffix}", sound, rate, "PCM_24")
    clip = sample(tmp_path / f"a.{suffix}", 4000, rate=8000)
    np.testing.assert_allclose(clip[300:], tone(440, 8000, 4000)[300:], atol=1e-3)


def test_only_the_start_of_a_long_recording_is_read(tmp_path):
    file = write_wav(tmp_path / "long.wav", np.ones(4_000_000), 16000)
    tracemalloc.start()
    sample(file, 800, rate=8000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < file.stat().st_size / 4


def test_a_streamed_wav_of_unknown_length_is_whole(tmp_path):
    file = write_wav(tmp_path / "a.wav", [16384] * 4)
    content = file.read_bytes()
    file.write_bytes(content[:4] + b"\xff" * 4 + content[8:40] + b"\xff" * 4 + content[44:])
    assert sample(file, 5).tolist() == [0.5, 0.5, 0.5, 0.5, 0]


def test_the_usual_rate_is_the_commonest(tmp_path):
    files = [write_wav(tmp_path / f"{n}.wav", [1], rate) for n, rate in enumerate((8000, 16000, 16000))]
    (tmp_path / "bad.wav").write_text("no")
    assert usual_rate([tmp_path / "bad.wav", *files]) == 16000
    assert usual_rate([tmp_path / "a.png"]) is None


def test_bad_clips_are_named_and_skipped(tmp_path):
    for suffix in ("wav", "flac", "aiff", "ogg"):
        file = tmp_path / f"cut.{suffix}"
        soundfile.write(file, np.random.default_rng(0).uniform(-0.5, 0.5, 16000), 8000)
        file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("not a sound at all")
    soundfile.write(tmp_path / "nan.wav", [0.0, np.nan], 8000, "FLOAT")
    soundfile.write(tmp_path / "loud.wav", [0.0, 3000.0], 8000, "FLOAT")
    write_wav(tmp_path / "silent.wav", [])
    write_wav(tmp_path / "fast.wav", [1], 2_000_000)
    write_wav(tmp_path / "slow.wav", [1], 1)
    write_wav(tmp_path / "wide.wav", np.ones((2, 100)))
    save(Image.fromarray(NOISE), tmp_path / "cover.png")
    bad = [*tmp_path.iterdir(), tmp_path / "gone.wav"]
    media = open_media([*bad, write_wav(tmp_path / "good.wav", [16384])], schema(16000, rate=8000))
    assert [remark.file for remark in media.remarks] == bad
    assert all(str(remark.file) in remark.text and remark.kind == "skipped file" for remark in media.remarks)
    assert media.kept.tolist() == [len(bad)]
    assert media.x[:, 0].tolist() == [0.5]


def test_an_image_takes_the_layout_of_the_input(tmp_path):
    file = save(Image.fromarray(NOISE), tmp_path / "a.png")
    assert np.array_equal(sample(file, 3, 24, 32), NOISE.transpose(2, 0, 1))
    assert np.array_equal(sample(file, 24, 32, 3, channels_last=True), NOISE)
    assert np.array_equal(sample(file, 4, 24, 32)[3], np.full((24, 32), 255))
    np.testing.assert_allclose(sample(file, 24, 32), NOISE @ [0.299, 0.587, 0.114], atol=0.51)


def test_shrinking_an_image_averages_its_pixels(tmp_path):
    stripes = np.tile(np.array([0, 200], np.uint8), (400, 300))
    stripes[200:] = 30
    for name in ("a.png", "a.jpg"):
        small = sample(save(Image.fromarray(stripes), tmp_path / name), 1, 8, 5)[0]
        np.testing.assert_allclose(small[:3], 100, atol=2)
        np.testing.assert_allclose(small[5:], 30, atol=2)


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_an_image_is_turned_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = save(Image.fromarray(NOISE), tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert np.array_equal(sample(file, 32, 24, 3, channels_last=True), np.rot90(NOISE, -1))


def test_palettes_alpha_inks_and_sixteen_bits(tmp_path):
    palette = Image.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    deep = Image.fromarray(np.full((2, 2), 30000, np.uint16))
    colours = {
        save(palette, tmp_path / "palette.gif"): [10, 20, 30],
        save(palette, tmp_path / "clear.png", transparency=1): [255, 255, 255],
        save(Image.new("RGBA", (2, 2), (255, 0, 0, 51)), tmp_path / "alpha.png"): [255, 204, 204],
        save(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), tmp_path / "cyan.jpg"): [0, 255, 255],
        save(Image.new("1", (2, 2), 1), tmp_path / "bit.bmp"): [255, 255, 255],
        **{save(deep, tmp_path / f"deep.{suffix}"): [30000 / 257] * 3 for suffix in ("png", "tif", "pgm")},
    }
    x = open_media(list(colours), schema(3, 1, 1)).x
    np.testing.assert_allclose(x[:, :, 0, 0], list(colours.values()), atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_bad_images_are_named_and_skipped(tmp_path):
    good = save(Image.fromarray(NOISE), tmp_path / "good.png")
    causes = {}
    for side in (9000, 12000, 60000):
        header = b"IHDR" + struct.pack(">II", side, side) + good.read_bytes()[24:29]
        content = good.read_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header)) + good.read_bytes()[33:]
        (tmp_path / f"{side}.png").write_bytes(content)
        causes[tmp_path / f"{side}.png"] = "the limit is 64,000,000 pixels"
    for name in ("cut.jpg", "cut.png"):
        file = save(Image.fromarray(NOISE), tmp_path / name)
        file.write_bytes(file.read_bytes()[:-200])
        causes[file] = "damaged"
    causes[save(Image.fromarray(NOISE), tmp_path / "script.jpg", format="EPS")] = "not an image of these kinds"
    causes[save(Image.new("F", (2, 2)), tmp_path / "floats.tif")] = "no known scale"
    media = open_media([good, *causes], schema(3, 8, 8))
    assert media.kept.tolist() == [0]
    for remark, cause in zip(media.remarks, causes.values(), strict=True):
        assert cause in remark.text


def test_an_input_that_does_not_fit_is_refused_with_one_that_does(tmp_path):
    with pytest.raises(UsageError, match=r"does not fit audio.*\[1, 8000\]"):
        sample(tmp_path / "a.wav", 40, 101, rate=8000)
    with pytest.raises(UsageError, match=r"does not fit images.*\[3, 64, 64\]"):
        sample(tmp_path / "a.png", 784)


def test_a_missing_library_gives_the_install_line(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "tierfed.data.media.audio", raising=False)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(UsageError, match=r"soundfile.*tierfed\[media\]"):
        sample(tmp_path / "a.wav", 8)


@pytest.fixture
def greys(tmp_path):
    return [save(Image.new("L", (4, 4), shade), tmp_path / f"{shade}.png") for shade in range(100)]


def test_only_new_and_changed_files_are_decoded_again(greys, monkeypatch):
    decoded = []
    decode = ImageDecoder.decode
    monkeypatch.setattr(ImageDecoder, "decode", lambda self, file: decoded.append(file) or decode(self, file))
    open_media(greys[:-1], schema(4, 4))
    save(Image.new("L", (9, 9), 200), greys[0])
    assert open_media(greys, schema(4, 4)).x[:, 0, 0].tolist() == [200, *range(1, 100)]
    assert decoded == [*greys[:-1], greys[0], greys[-1]]


def test_a_set_larger_than_the_cache_is_read_in_batches_by_several_threads(greys, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 200_000)
    tracemalloc.start()
    x = open_media(greys, schema(3, 128, 128)).x
    with ThreadPoolExecutor(2) as pool:
        shades = list(pool.map(lambda rows: [block.mean() for block in blocks(rows)], [x, x]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shades == [list(range(100))] * 2
    assert peak < x.nbytes / 6


def test_a_selection_is_pickled_as_its_own_paths(greys):
    pickled = pickle.dumps(open_media(greys, schema(3, 64, 64)).x.select(np.array([7, 3])))
    assert len(pickled) < 2000
    assert pickle.loads(pickled)[:, 0, 0, 0].tolist() == [7, 3]


def test_a_file_that_vanishes_is_named(greys):
    x = open_media(greys, schema(4, 4)).x
    greys[5].unlink()
    with pytest.raises(UsageError, match=r"5\.png any more: No such file"):
        x[:]
