"""Reading an `.npz`: sizes and shapes first, so that nothing is unpacked only to be refused."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from tierfed.data.limits import check_size
from tierfed.data.samples import NUMBER_KINDS, Samples, check_shapes, from_arrays, stays_narrow
from tierfed.data.tokens import BYTES_PER_TOKEN
from tierfed.data.wording import listing
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import BLOCK, Array

_SAVE = "numpy.savez(file, x=..., y=...)"
# zipfile and numpy's header parser have no common error for damaged input.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, SyntaxError, TokenError)


@dataclass(frozen=True)
class _Member:
    """One array of an `.npz`, whose header has been read and whose values have not."""

    stream: IO[bytes]
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]

    @property
    def memory(self) -> int:
        return prod(self.shape) * max(self.dtype.itemsize, 4)

    def read(self, as_float32: bool = False) -> Array:
        """Read the values. They are converted block by block, so that the stored form is never in memory as a whole."""
        convert = as_float32 and self.dtype.kind in NUMBER_KINDS
        values = np.empty(prod(self.shape), np.float32 if convert else self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(values), BLOCK):
                block = values[start : start + BLOCK]
                stored = self.stream.read(len(block) * self.dtype.itemsize)
                block[:] = np.frombuffer(stored, self.dtype, len(block))
        return values.reshape(self.shape, order="F" if self.fortran else "C")


def read_npz(path: Path, schema: Schema) -> Samples:
    with _opened(path) as archive:
        members = _members(archive, path, schema)
        shape = members["x"].shape
        check_shapes(shape, members["y"].shape if "y" in members else None, schema, str(path))
        if schema.has_tokens:
            check_size(path, prod(shape) // schema.input[0], BYTES_PER_TOKEN * prod(shape))
        rows = 0 if schema.has_tokens else shape[0]
        check_size(path, rows, sum(member.memory for member in members.values()))
        x = members["x"].read(as_float32=not stays_narrow(members["x"].dtype, prod(shape)))
        y, owners = (members[name].read() if name in members else None for name in ("y", "device"))
    return from_arrays(x, y, owners, schema, str(path))


def array_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of `x`, and those of `y` and `device` if the file has them, without reading any values."""
    with _opened(path) as archive:
        members = _members(archive, path, Schema(task="autoencoder", input=(1,), outputs=1))
        return {name: member.shape for name, member in members.items()}


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _DAMAGE as error:
        raise UsageError(
            f"{path} is damaged, cut short or not an .npz; copy it again, or write it with {_SAVE}"
        ) from error


def _members(archive: zipfile.ZipFile, path: Path, schema: Schema) -> dict[str, _Member]:
    """Open the arrays that the task needs, by name."""
    stored = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
    members = {}
    wanted = ("x", "device") if schema.has_tokens else ("x", "y", "device")
    # With nothing but samples in it, a file is unlabelled. Any further array may be the labels under another name.
    needs_y = schema.needs_labels and not schema.label_from and not {"x", "device"}.issuperset(map(str.lower, stored))
    for name in wanted:
        if entry := stored.get(name) or stored.get(name.title()):
            members[name] = _open(archive, entry, f"{path}: {name}")
        elif name == "x" or (name == "y" and needs_y):
            raise UsageError(
                f"{path} has no array {name!r} (it has {listing(list(stored)) or 'none'}); write it with {_SAVE}"
            )
    return members


def _open(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, place: str) -> _Member:
    # Other methods unpack without bound in a single read, and numpy never writes them.
    # Nor does it write comments: one comes from damage that has swallowed the next entry.
    if (
        entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        or entry.header_offset < 0
        or entry.comment
    ):
        raise ValueError("not an entry that numpy wrote")
    stream = archive.open(entry)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("not a plain array")
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.hasobject:
        raise UsageError(
            f"{place} holds Python objects, which are unsafe to load; save it with .astype(float) or .astype(str)"
        )
    # Reading to the entry's very end is what makes zipfile verify its checksum.
    if min(shape, default=0) < 0 or stream.tell() + prod(shape) * dtype.itemsize != entry.file_size:
        raise ValueError("the shape does not match the size")
    return _Member(stream, shape, fortran, dtype)
