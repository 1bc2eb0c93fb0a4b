"""A decoder written from docs/protocol.md, a bit at a time, that shares no code with tierfed's."""

import struct

import numpy as np

F32 = np.float32


class Blob:
    def __init__(self, contents):
        self.rest = contents

    def fields(self, layout):
        size = struct.calcsize(f"<{layout}")
        taken = self.rest[:size]
        self.rest = self.rest[size:]
        return struct.unpack(f"<{layout}", taken)

    def bits(self, count):
        return [int(bit) for byte in self.fields(f"{-(-count // 8)}B") for bit in f"{byte:08b}"][:count]

    def planes(self, count, width):
        bits = self.bits(count * width)
        return [sum(bits[place * count + index] << place for place in range(width)) for index in range(count)]

    def rice_list(self, count):
        if not count:
            return []
        (form,) = self.fields("B")
        if form < 32:
            parameters = [form] * count
            remainders = self.planes(count, form)
        else:
            each = self.planes(-(-count // 32), 5)
            parameters = [parameter for parameter in each for _ in range(32)]
            remainders = [number for parameter in each for number in self.planes(32, parameter)]
        quotients = [len(zeros) for zeros in "".join(f"{byte:08b}" for byte in self.rest).split("1")[:count]]
        assert sum(quotients) + count <= 3 * (count + 32)
        self.bits(sum(quotients) + count)
        return [(quotients[index] << parameters[index]) + remainders[index] for index in range(count)]

    def position_set(self, length):
        (count,) = self.fields("I")
        listed = [-1]
        for gap in self.rice_list(min(count, length - count)):
            listed.append(listed[-1] + 1 + gap)
        return listed[1:] if 2 * count <= length else [place for place in range(length) if place not in listed]

    def signed(self, count):
        return [(code // 2 + 1) * (-1) ** (code % 2) for code in self.rice_list(count)]


def decode(contents, held=None):
    blob = Blob(contents)
    encoding, length = blob.fields("BI")
    if encoding == 4:
        vector = np.array(_weights(blob, length, held), F32)
    else:
        vector = np.zeros(length, F32)
        positions = blob.position_set(length)
        vector[positions] = {1: _top_k, 2: _ternary, 3: _qsgd}[encoding](blob, positions, length)
    assert not blob.rest
    return vector


def _top_k(blob, positions, length):
    bits, lowest, step = blob.fields("Bff")
    if bits == 32:
        return blob.fields(f"{len(positions)}f")
    codes = (divmod(code, 2 ** (bits - 1)) for code in blob.planes(len(positions), bits))
    return [(-1) ** sign * (F32(lowest) + F32(level) * F32(step)) for sign, level in codes]


def _ternary(blob, positions, length):
    (runs,) = blob.fields("I")
    magnitudes = [
        magnitude
        for count, magnitude in zip(blob.fields(f"{runs}I"), blob.fields(f"{runs}f"), strict=True)
        for _ in range(count)
    ]
    return [
        (-1) ** sign * magnitude for sign, magnitude in zip(blob.planes(len(positions), 1), magnitudes, strict=True)
    ]


def _qsgd(blob, positions, length):
    units = blob.fields(f"{-(-length // 512)}f")
    levels = blob.signed(len(positions))
    return [F32(level) * F32(units[place // 512]) for place, level in zip(positions, levels, strict=True)]


def _weights(blob, length, held):
    values = []
    while len(values) < length:
        size, form, exponent = blob.fields("IBb")
        before = [0.0] * size if form < 2 else held[len(values) : len(values) + size].tolist()
        if form in (0, 3):
            values += before if form else blob.fields(f"{size}f")
            continue
        integers = [round(number / 2.0**exponent) for number in before]
        positions = blob.position_set(size)
        for place, change in zip(positions, blob.signed(len(positions)), strict=True):
            integers[place] += change
        values += [number * 2.0**exponent for number in integers]
    return values
