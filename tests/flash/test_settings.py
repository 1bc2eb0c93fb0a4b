"""Settings and samples, written by Python and read by the C client's own code under ASan and UBSan."""

import struct
import subprocess
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from random import Random

import numpy as np
import pytest

from support.certificates import self_signed
from tierfed.data import Dataset
from tierfed.data.lazy import LazyArray
from tierfed.errors import UsageError
from tierfed.link.client import Server
from tierfed.schema import Schema
from tierfed.util.arrays import BLOCK
from tierfed_flash import samples, settings
from tierfed_flash.building import PORTS, compiled
from tierfed_flash.chips import CHIPS
from tierfed_flash.order import Order
from tierfed_flash.sealing import HEADER, sealed

OK, ABSENT, OTHER_VERSION, DAMAGED = range(4)
SERVER = Server("gateway.local", 1883)
ORDER = Order("pump-7", SERVER)
SCHEMA = Schema(task="classification", input=(2,), outputs=3)
DATASET = Dataset(np.float32([[1, 2], [3, 4.5]]), np.int64([2, 0]))
RECORDS = {"settings": settings.encode(ORDER), "samples": samples.encode(SCHEMA, DATASET)}


@pytest.fixture(scope="module")
def read():
    readers = [PORTS / "common" / f"tf_{name}.c" for name in ("recording", "seal", "settings")]
    sources = [Path(__file__).with_name("records.c"), *readers]
    program = compiled("cc", sources, ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], "records")

    def run(kind, *records):
        """The seal and the fields of each."""
        given = b"".join(struct.pack("<I", len(record)) + record for record in records)
        done = subprocess.run([program, kind], input=given, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr.decode()
        lines = [line.split() for line in done.stdout.decode().splitlines()]
        assert len(lines) == len(records)
        return [(int(seal), [bytes.fromhex(field[1:]) for field in fields]) for seal, *fields in lines]

    return run


def test_every_setting_reaches_c_but_not_the_key_beside_the_certificate(read, tmp_path):
    certificate, key = self_signed(tmp_path)
    (tmp_path / "both.pem").write_text(key.read_text() + certificate.read_text())
    server = Server("gateway.local", 8883, True, "pump", "p'$ß w")
    order = Order("pump-7", server, "plant/2", "small", "Café", "secret 1", tmp_path / "both.pem")
    texts = ("pump-7", "plant/2", "small", "gateway.local", "pump", "p'$ß w", "Café", "secret 1")
    expected = [b"\xb3\x22", b"\1", *(text.encode() for text in texts), certificate.read_bytes()]
    assert read("settings", settings.encode(order)) == [(OK, expected)]


def test_absent_settings_are_empty_and_the_rest_of_the_region_is_ignored(read):
    expected = [b"\x5b\x07", b"\0", b"pump-7", b"", b"", b"gateway.local", *[b""] * 5]
    assert read("settings", RECORDS["settings"].ljust(settings.MAX_SIZE, b"\xff")) == [(OK, expected)]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"id": "pump 7"}, "the id 'pump 7' will not do"),
        ({"tier": "x" * 17}, "the tier"),
        ({"site": "a//b"}, "the site"),
        ({"server": Server("gateway", 0)}, "port is 0"),
        ({"server": Server("gateway", 1, False, "u" * 101, "hunter2" * 15)}, "200 bytes together"),
        ({"wifi": "é" * 17}, "the Wi-Fi name takes 34 bytes"),
        ({"wifi_password": "hunter2\0"}, "the Wi-Fi password holds a NUL"),
        ({"ca": Path(__file__)}, "holds no certificate"),
        ({"ca": Path(__file__).with_name("absent.pem")}, "cannot read"),
    ],
)
def test_settings_that_a_board_cannot_use_are_refused(change, complaint):
    with pytest.raises(UsageError, match=complaint) as raised:
        settings.encode(replace(ORDER, **change))
    assert "hunter2" not in str(raised.value)


def test_too_many_certificates_are_refused(tmp_path):
    (tmp_path / "many.pem").write_text(self_signed(tmp_path)[0].read_text() * 10)
    with pytest.raises(UsageError, match="a board has 4,096"):
        settings.encode(replace(ORDER, ca=tmp_path / "many.pem"))


@pytest.mark.parametrize(
    ("x", "width"),
    [
        (np.arange(1 << 16, dtype=np.uint16).view(np.float16), 2),
        (np.arange(-(1 << 15), 1 << 15), 2),
        (np.arange(-(1 << 15), 1 << 15) / 32768, 2),
        ([1, 12345 / 32768], 4),
        ([0.1, np.nan, 1e6, -1e-30, 2049, 0], 4),
    ],
    ids=["every float16", "every int16", "all 16-bit audio", "audio that reaches 1", "float32"],
)
def test_samples_lose_nothing_in_the_narrowest_form(read, x, width):
    with np.errstate(invalid="ignore"):
        x = np.array(x, np.float32).reshape(2, -1)
    y = np.float32([[0.1, -2, 3], [4, 5, 6e20]])
    record = samples.encode(Schema(task="regression", input=x.shape[1:], outputs=3), Dataset(x, y))
    assert len(record) == 32 + y.nbytes + width * x.size
    [(seal, fields)] = read("samples", record)
    assert seal == OK
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal([np.frombuffer(field, np.float32) for field in fields[0::2]], x)
    np.testing.assert_array_equal([np.frombuffer(field, np.float32) for field in fields[1::2]], y)


@pytest.mark.parametrize(("version", "steps"), [(1, 1), (2, 32768)])
def test_stored_samples_of_each_version_are_read(read, version, steps):
    record = (Path(__file__).parent / "stored" / f"samples-{version}").read_bytes()
    assert HEADER.unpack_from(record)[1] == version
    [(_, fields)] = read("samples", record)
    x = np.divide([[-32768, 2049, 5], [32767, 0, -1]], steps).tolist()
    assert [np.frombuffer(field, np.float32).tolist() for field in fields] == [x[0], [2], x[1], [0]]


def test_windows_that_cannot_fit_are_refused_before_any_is_gathered():
    class Log:
        shape = (5_000_000, 3, 128)
        dtype = np.dtype(np.float32)

    schema = Schema(task="classification", input=(3, 128), outputs=2, window=128, stride=1)
    data = Dataset(LazyArray([Log()]), np.zeros(Log.shape[0], np.int64))
    with pytest.raises(UsageError, match=r"at most 1,018 of these 5,000,000; .* raise data\.stride"):
        samples.encode(schema, data, CHIPS["stm32f4"])
    with pytest.raises(UsageError, match="less than 2 GiB"):
        samples.encode(schema, data)


def test_the_form_suits_every_block_of_lazy_samples():
    x = np.ones((3, BLOCK), np.float32)
    x[-1, -1] = 0.1
    schema = Schema(task="multi-label", input=(BLOCK,), outputs=2)
    y = np.float32([[0, 1], [1, 1], [0, 0]])
    assert samples.encode(schema, Dataset(LazyArray([x]), y))[32:] == y.tobytes() + x.tobytes()


def test_a_class_is_one_float(read):
    [(_, fields)] = read("samples", RECORDS["samples"])
    assert [np.frombuffer(field, np.float32).tolist() for field in fields] == [[1, 2], [2], [3, 4.5], [0]]


def test_a_task_that_the_client_cannot_train_is_named():
    with pytest.raises(UsageError, match="task is next-token"):
        samples.encode(Schema(task="next-token", input=(2,), outputs=3), DATASET)


@pytest.mark.parametrize("kind", RECORDS)
def test_any_flipped_bit_or_cut_is_noticed(read, kind):
    record = RECORDS[kind]
    number = int.from_bytes(record, "little")
    flipped = [(number ^ 1 << bit).to_bytes(len(record), "little") for bit in range(8 * len(record))]
    expected = [ABSENT] * 32 + [OTHER_VERSION] * 32 + [DAMAGED] * (8 * len(record) - 64)
    assert read(kind, *flipped) == [(seal, []) for seal in expected]
    expected = [ABSENT] * HEADER.size + [DAMAGED] * (len(record) - HEADER.size)
    assert read(kind, *(record[:size] for size in range(len(record)))) == [(seal, []) for seal in expected]
    assert read(kind, b"\xff" * 64, bytes(64)) == [(ABSENT, [])] * 2


@pytest.mark.parametrize("kind", RECORDS)
def test_a_wrong_body_under_a_right_checksum_is_read_safely(read, kind):
    random = Random(0)
    magic = RECORDS[kind][:4]
    body = RECORDS[kind][HEADER.size :]
    assert {seal for seal, _ in read(kind, *(sealed(magic, 1, body[:size]) for size in range(len(body))))} == {DAMAGED}
    bodies = [bytearray(body) for _ in range(2000)]
    for damaged in bodies:
        for _ in range(random.randint(1, 3)):
            damaged[random.randrange(len(damaged))] = random.choice((0, 1, 2, 0x10, 0x40, 0x80, 0xFF))
    assert {seal for seal, _ in read(kind, *(sealed(magic, 1, bytes(damaged)) for damaged in bodies))} == {OK, DAMAGED}


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_no_two_regions_share_a_sector(chip):
    def sector(address):
        if chip.name != "stm32f4":
            return address // (1024 if chip.name == "nrf51" else 4096)
        return sum(address - 0x0800_0000 >= 1024 * start for start in (16, 32, 48, 64, *range(128, 1024, 128)))

    for lower, upper in combinations(sorted(chip.regions.values()), 2):
        assert sector(lower.end - 1) < sector(upper.address)
    assert chip.slots[0].size == chip.slots[1].size and chip.settings.size == settings.MAX_SIZE
