"""MQTT's framing, against the examples in the standard (version 3.1.1, tables 2.4 and 3.4)."""

import pytest

from tierfed.protocol import mqtt


@pytest.mark.parametrize(
    ("length", "digits"),
    [(0, "00"), (127, "7f"), (128, "8001"), (16_383, "ff7f"), (16_384, "808001"), (2_097_152, "80808001")],
)
def test_the_remaining_length_is_written_and_read_as_the_standard_says(length, digits):
    header = bytes.fromhex("30" + digits)
    assert mqtt.frame(mqtt.PUBLISH, bytes(length)) == header + bytes(length)
    assert mqtt.read_header(header) == mqtt.Header(len(header), len(header) + length)
    assert mqtt.read_header(b"abc" + header, 3) == mqtt.Header(3 + len(header), 3 + len(header) + length)
    assert mqtt.read_header(header[:-1]) is None


def test_a_length_of_more_than_four_bytes_is_marked():
    assert mqtt.read_header(b"\x30\xff\xff\xff\x7f") == mqtt.Header(5, 5 + 268_435_455)
    assert mqtt.read_header(b"\x30\xff\xff\xff\xff").is_overlong


def test_a_publish_has_its_topic_and_at_qos_1_its_id():
    assert mqtt.publish("a/b", b"hi") == b"\x30\x07\x00\x03a/bhi"
    assert mqtt.publish("a/b", b"hi", 10) == b"\x32\x09\x00\x03a/b\x00\x0ahi"


def test_a_string_that_is_cut_short_ends_past_its_data():
    assert mqtt.read_string(b"?\x00\x03a/b!", 1) == (b"a/b", 6)
    assert mqtt.read_string(b"\x00\x03a") == (b"a", 5)
