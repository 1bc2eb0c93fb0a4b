"""How well a job hides a device's data from the gateway, and the words in which a user states that."""

from math import inf, isfinite
from typing import Self

import msgspec

from tierfed.errors import UsageError
from tierfed.protocol.messages import Hello

_ROUNDING = 1e-4
"""Figures that differ by less than this share are the same, since they are printed with six digits."""
_WORDS = "none, or any of masking, masking=DEVICES, noise, noise=MULTIPLE, epsilon=E and delta=D, joined by commas"


class Protection(msgspec.Struct, frozen=True, kw_only=True):
    """The masking and noise that a job has, or that a device demands.

    The default is no protection at all. A figure that is 0 or None has not been stated.
    """

    masked: bool = False
    """Updates and norm statistics leave the device only under secure aggregation."""
    cohort: int = 0
    """The number of devices that a masked round is drawn for."""
    noisy: bool = False
    """The device adds its own noise to all that it sends."""
    noise: float = 0.0
    """The deviation of that noise, as a multiple of the bound on an update's L2 norm."""
    epsilon: float | None = None
    """The budget that the noise is sized for."""
    delta: float | None = None

    @classmethod
    def announced(cls, hello: Hello) -> Self:
        """Return the protection that a gateway says its job has."""
        return cls(
            masked=bool(hello.masked),
            cohort=hello.cohort,
            noisy=hello.epsilon is not None,
            noise=as_stated(hello.noise),
            epsilon=hello.epsilon,
            delta=hello.delta,
        )

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the words of `--require` or `--allow`, which are also what `str` gives."""
        if text.strip() == "none":
            return cls()
        figures: dict[str, float] = {}
        try:
            for word in text.split(","):
                name, figure = _read_word(word.strip())
                if name in ("masking", "noise"):  # The bare word must not undo a figure that was given beside it.
                    figure = max(figure, figures.get(name, 0))
                figures[name] = figure
        except ValueError:
            raise UsageError(f"{text!r} is no protection; write {_WORDS}, with numbers above 0") from None
        return cls(
            masked="masking" in figures,
            cohort=int(figures.get("masking", 0)),
            noisy=any(name != "masking" for name in figures),
            noise=figures.get("noise", 0.0),
            epsilon=figures.get("epsilon"),
            delta=figures.get("delta"),
        )

    def __str__(self) -> str:
        words = []
        if self.masked:
            words.append(f"masking={self.cohort}" if self.cohort else "masking")
        if self.noisy:
            figures = {"noise": self.noise, "epsilon": self.epsilon, "delta": self.delta}
            stated = [f"{name}={figure:g}" for name, figure in figures.items() if figure]
            words += stated if stated else ["noise"]
        return ",".join(words) if words else "none"

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, contents: bytes) -> Self:
        return msgspec.json.decode(contents, type=cls)

    def at_least(self, other: "Protection") -> "Protection":
        """Return the stronger of the two in each respect."""
        return Protection(
            masked=self.masked or other.masked,
            cohort=max(self.cohort, other.cohort),
            noisy=self.noisy or other.noisy,
            noise=max(self.noise, other.noise),
            epsilon=min(self.epsilon, other.epsilon, key=_looseness),
            delta=min(self.delta, other.delta, key=_looseness),
        )

    def at_most(self, other: "Protection") -> "Protection":
        """Return the weaker of the two in each respect."""
        return Protection(
            masked=self.masked and other.masked,
            cohort=min(self.cohort, other.cohort),
            noisy=self.noisy and other.noisy,
            noise=min(self.noise, other.noise),
            epsilon=max(self.epsilon, other.epsilon, key=_looseness),
            delta=max(self.delta, other.delta, key=_looseness),
        )

    def shortfall(self, wanted: "Protection") -> str | None:
        """Say how a job with this protection falls short of the wanted one, or return None if it does not."""
        if wanted.masked and not self.masked:
            return "has no secure aggregation"
        if self.cohort < wanted.cohort:
            return f"masks among fewer than {wanted.cohort} devices"
        if wanted.noisy and not self.noisy:
            return "has no noise on the devices"
        if _looseness(self.epsilon) > _looseness(wanted.epsilon) * (1 + _ROUNDING):
            return f"does not keep to an epsilon of {wanted.epsilon:g}"
        if _looseness(self.delta) > _looseness(wanted.delta) * (1 + _ROUNDING):
            return f"does not keep to a delta of {wanted.delta:g}"
        if self.noise < wanted.noise * (1 - _ROUNDING):
            return f"has less noise than {wanted.noise:g}"
        return None


def as_stated(figure: float) -> float:
    """Round a figure to the digits that a protection is printed with."""
    return float(f"{figure:g}")


def _looseness(budget: float | None) -> float:
    """Return a budget as a number to compare. One that is not stated sets no limit."""
    return inf if budget is None else budget


def _read_word(word: str) -> tuple[str, float]:
    """Return a word's name and its figure, which is 0 if it has none. A mistake raises ValueError."""
    if word in ("masking", "noise"):
        return word, 0.0
    name, text = word.split("=")
    figure = int(text) if name == "masking" else float(text)
    if name not in ("masking", "noise", "epsilon", "delta") or not (isfinite(figure) and figure > 0):
        raise ValueError(word)
    return name, figure
