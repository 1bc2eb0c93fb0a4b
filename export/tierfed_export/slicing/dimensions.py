"""Axes whose length follows the width, and the unification that finds which units they share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import lcm

import numpy as np
from numpy.typing import ArrayLike


class Conflict(Exception):
    """Two axes must agree, and no one pattern of units fits both."""


class Dimension:
    """A tensor's axis in every tier, widest first. It is a group of its own until it is found to have parts."""

    def __init__(self, sizes: ArrayLike) -> None:
        self.sizes = np.asarray(sizes)
        self.varies = bool((self.sizes != self.sizes[0]).any())
        self.parts: list[Run] | None = None

    def runs(self) -> Iterator["Run"]:
        """Yield the groups and fixed stretches that lie end to end along this axis."""
        waiting = [Run(self)]
        while waiting:
            yield _next(waiting)


@dataclass(frozen=True)
class Run:
    """A dimension's units, with `inner` positions for each."""

    units: Dimension
    inner: int = 1


def tie(whole: Dimension, part: Dimension, outer: int = 1, inner: int = 1) -> None:
    """Record that `whole` is `outer` repeats of `part`, with `inner` positions for each of its own."""
    if whole.varies or part.varies:
        join(whole, [Run(part, inner)] * outer)


def join(whole: Dimension, parts: Sequence[Run]) -> None:
    """Record that `whole` is these parts, end to end."""
    if any(whole.sizes != sum(run.units.sizes * run.inner for run in parts)):
        raise Conflict
    left = [Run(whole)]
    right = [run for run in reversed(parts) if run.units.sizes.any()]
    while left:
        a = _next(left)
        b = _next(right)
        if a == b:
            continue
        if a.units is b.units:
            raise Conflict
        if (a.units.sizes * a.inner > b.units.sizes * b.inner).any():
            left += _begin(a, b)
        else:
            right += _begin(b, a)


def _begin(long: Run, short: Run) -> list[Run]:
    """Make the long run begin with the short one, and return what is left, which must shrink with the width."""
    step = lcm(long.inner, short.inner)
    count, odd = np.divmod(short.units.sizes * short.inner, step)
    rest = long.units.sizes - count * (step // long.inner)
    if odd.any() or rest[-1] < 0 or (np.diff(rest) > 0).any():
        raise Conflict
    shared = short.units
    left_over = [Dimension(rest)] if rest.any() else []
    if step != short.inner:
        shared = Dimension(count)
        short.units.parts = [Run(shared, step // short.inner)]
    long.units.parts = [Run(shared, step // long.inner), *map(Run, left_over)]
    return [Run(units, long.inner) for units in left_over]


def _next(stack: list[Run]) -> Run:
    """Take the first run that has no parts. A fixed one is a copy, since it may be cut anywhere."""
    run = stack.pop()
    while run.units.varies and run.units.parts:
        stack += [Run(part.units, part.inner * run.inner) for part in reversed(run.units.parts)]
        run = stack.pop()
    return run if run.units.varies else Run(Dimension(run.units.sizes * run.inner))
