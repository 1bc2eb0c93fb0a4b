"""Finding the signals, frames and window of a Fourier transform, from the places of the values that it takes."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tierfed.submodels.front_end import LARGEST_COUNT, LARGEST_RADIX, FrontEnd, Operation, Step
from tierfed_export.layer_table.calls import BATCH, NoTable
from tierfed_export.layer_table.traced import PADDING, Form, Shape, Traced

_IRREGULAR = "transforms values that are not evenly spaced frames of the input's signals"


def padded(signal: Traced, margins: tuple[int, ...], mode: str, value: float | None = None) -> Traced:
    """Return a signal with zeros, or its reflection, beyond its ends."""
    if mode not in ("constant", "reflect") or value or signal.front_end or signal.source:
        raise NoTable("uses pad, other than with zeros or a reflection before its transform")
    signal = signal.without_window()
    fill = PADDING if mode == "constant" else None
    return replace(signal, places=functional.pad(signal.places, margins, mode, fill))


def spectra_of(frames: Traced, size: int, gain: float) -> Traced:
    """Return the transform along the last axis, which is cut or filled up to `size`. `gain` multiplies its power."""
    if frames.front_end or frames.source:
        raise NoTable("transforms what is no longer the input's signal")
    frames, window = _apart_from_window(frames)
    frames = _with_time_last(replace(frames, places=frames.places[..., :size]))
    rows = frames.places.reshape(-1, frames.places.shape[-1]).long()
    # A signal is known by its row of the array. Each has its frames in order, whatever axes the tensor has.
    starts, signal_of_row = (rows.amax(1) // frames.shape.bins * frames.shape.bins).unique(return_inverse=True)
    order = signal_of_row.argsort(stable=True)
    if len(starts) % BATCH or len(rows) % len(starts):
        raise NoTable(_IRREGULAR)
    shape = Shape(len(starts) // BATCH, len(rows) // len(starts), size // 2 + 1)
    front_end = _fitted(rows[order].view(BATCH, shape.signals, shape.frames, -1), frames.shape, size)
    if window is not None or rows.shape[1] < size:
        taps = torch.ones(rows.shape[1]) if window is None else window[:size]
        front_end = replace(front_end, window=taps.numpy().astype("<f4").tobytes())
    _check_sizes(front_end)
    places = shape.places().view(len(rows), -1)[order.argsort()].view(*frames.places.shape[:-1], -1)
    steps = () if gain == 1 else (Step.by(Operation.MULTIPLY, gain),)
    return Traced(places, shape, replace(front_end, sample_steps=frames.steps), steps, Form.COMPLEX)


def _apart_from_window(frames: Traced) -> tuple[Traced, Tensor | None]:
    """Return the frames before their last multiplication, and its constants, if every frame has the same."""
    if frames.window is not None:
        rows = frames.window.reshape(-1, frames.window.shape[-1])
        if (rows == rows[0]).all():
            return replace(frames, window=None), rows[0].float()
    return frames.without_window(), None


def _with_time_last(frames: Traced) -> Traced:
    """Transpose the C client's array if time runs along the input's first axis, and not its last."""
    rows, _, columns = frames.shape
    if columns == 1 or rows == 1 or not (frames.places.diff() == columns).any():
        return frames
    shape = Shape(columns, 1, rows)
    sample, row, _, column = frames.shape.coordinates(frames.places.clamp(min=0))
    places = torch.where(frames.places == PADDING, PADDING, shape.places()[sample, column, 0, row])
    return replace(frames, places=places, shape=shape, steps=(*frames.steps, Step(Operation.TRANSPOSE, rows, columns)))


def _fitted(places: Tensor, sample: Shape, size: int) -> FrontEnd:
    """Return the front end that reads exactly these places, which lie by sample, signal, frame and time."""
    _, signals, frames, taps = places.shape
    read = [signal[signal != PADDING] for signal in places[0, :2]]
    if not all(map(len, read)):
        raise NoTable(_IRREGULAR)
    first = int(read[0].min())
    pitch = int(read[-1].min()) - first
    length = int(read[0].max()) + 1 - first
    starts = [_start_of(frame, first) for frame in places[0, 0, :2]]
    hop = starts[-1] - starts[0]
    times = starts[0] + hop * torch.arange(frames)[:, None] + torch.arange(taps)
    origins = first + sample.size * torch.arange(BATCH)[:, None] + pitch * torch.arange(signals)
    for reflects in (False, True):
        taken = torch.where(times < length, times.abs(), 2 * (length - 1) - times) if reflects else times
        expected = torch.where((taken >= 0) & (taken < length), origins[..., None, None] + taken, PADDING)
        if hop >= 0 and torch.equal(expected, places):
            return FrontEnd(
                signals=signals,
                first=first,
                pitch=pitch,
                length=length,
                reflects=reflects,
                frames=frames,
                start=starts[0],
                hop=hop,
                size=size,
            )
    raise NoTable(_IRREGULAR)


def _start_of(frame: Tensor, first: int) -> int:
    """Return the time at which a frame starts. Where its places rise, it is within its signal."""
    rising = ((frame.diff() == 1) & (frame[:-1] != PADDING)).nonzero()
    inside = int(rising[0]) if len(rising) else int(frame.argmax())
    return int(frame[inside]) - first - inside


def _check_sizes(front_end: FrontEnd) -> None:
    if max(front_end.signals, front_end.length, front_end.frames, front_end.hop, front_end.size) > LARGEST_COUNT:
        raise NoTable(f"has a signal or a frame of over {LARGEST_COUNT:,} values")
    if front_end.radix > LARGEST_RADIX:
        raise NoTable(
            f"transforms {front_end.size:,} values; choose a size with no prime factor over {LARGEST_RADIX:,}"
        )
