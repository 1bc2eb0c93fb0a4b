"""Token arrays and plain text, cut into the windows that a language model takes."""

import unicodedata
from pathlib import Path

import numpy as np

from tierfed.data.csv.lines import not_text, open_text
from tierfed.data.limits import check_size
from tierfed.errors import UsageError
from tierfed.schema import Schema
from tierfed.util.arrays import Array, Floats, Indices

BYTES_PER_TOKEN = 12
"""The memory for a token: once as a float32 input, and once as an int64 target."""


def read_text(path: Path, encoding: str | None) -> str:
    check_size(path, 0, BYTES_PER_TOKEN * path.stat().st_size)
    with open_text(path, encoding) as file:
        text = file.read().removeprefix("\ufeff")
    if "\0" in text:
        raise UsageError(not_text(path, "has zero bytes: it is damaged, or", encoding))
    return text


def characters_in(text: str) -> set[str]:
    return set(unicodedata.normalize("NFC", text))


def encode_text(text: str, schema: Schema) -> Indices:
    """Turn text into tokens: each character's place in `schema.characters`. All others share the token after those."""
    if not schema.characters:
        raise UsageError(
            'the job does not list its characters, so it cannot read text; add characters = "..." under [data], '
            "or name a .txt as data.train, and export again"
        )
    points = np.frombuffer(unicodedata.normalize("NFC", text).encode("utf-32-le", "surrogatepass"), "<u4")
    known = list(map(ord, schema.characters))
    tokens = np.full(max(known) + 2, len(known), np.int64)
    tokens[known] = np.arange(len(known))
    return tokens.take(points, mode="clip")


def check_token_shape(shape: tuple[int, ...], schema: Schema, place: str) -> None:
    span = _span(schema)
    if len(shape) != 1 and shape[1:] != (span,):
        why = ", whose last is only a target" if span > schema.input[0] else ""
        raise UsageError(
            f"{place}: x has shape {list(shape)}; give one stream of tokens, [T], or windows of {span}{why}, "
            f"[N, {span}]. Or correct input under [model]"
        )


def windows(tokens: Floats | Indices, schema: Schema, place: str) -> tuple[Floats, Indices]:
    """Cut tokens into windows, and return the inputs and the targets. A stream loses the tail that fills no window."""
    _check_tokens(tokens, schema, place)
    (length,) = schema.input
    ahead = _span(schema) - schema.input[0]
    if tokens.ndim == 1:
        whole = max(len(tokens) - ahead, 0) // length * length
        x = tokens[:whole].reshape(-1, length)
        y = tokens[ahead : whole + ahead].reshape(-1, length)
    else:
        x = tokens[:, :length]
        y = tokens[:, ahead:]
    return np.ascontiguousarray(x, np.float32), y.astype(np.int64)


def _span(schema: Schema) -> int:
    """Return the tokens in a window, with the further target that next-token prediction needs."""
    if schema.task == "next-token":
        return schema.input[0] + 1
    return schema.input[0]


def _check_tokens(tokens: Array, schema: Schema, place: str) -> None:
    masked = schema.task == "masked-token"
    last = schema.mask_token - 1 if masked else schema.outputs - 1
    wrong = ~((tokens >= 0) & (tokens <= last) & (tokens == np.floor(tokens)))
    if wrong.any():
        index = [int(axis) for axis in np.unravel_index(wrong.argmax(), tokens.shape)]
        note = f", and {last + 1} is the mask" if masked else ""
        raise UsageError(
            f"{place}, x{index} is {tokens[tuple(index)]:.9g}, but tokens are whole numbers from 0 to {last}{note}; "
            "correct it, or vocabulary under [model]"
        )
