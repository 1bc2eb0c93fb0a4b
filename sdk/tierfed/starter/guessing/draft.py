"""A job file in the making: its keys, the comments beside them, and what was found on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tierfed.util.names import printable

Value = str | int | float | Sequence["Value"] | Mapping[str, "Value"]

_HEADINGS = {
    "": "# A tierfed job. Paths are relative to this file, and docs/job.md lists every key.",
    "model": "[model]",
    "tiers": "[tiers]                      # name = width. A device gets the widest tier that it can afford",
    "data": "[data]",
    "train": "[train]",
    "round": "[round]",
    "compress": "[compress]",
    "fleet": "[[fleet]]                    # for the emulator only. Repeat it for each kind of device",
}
_COMMENT_COLUMN = 28


@dataclass
class Draft:
    """A draft holds a job's keys by their dotted names, in the order in which they were set."""

    values: dict[str, Value] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)
    remarks: dict[str, Sequence[str]] = field(default_factory=dict)
    """Further lines of comment, above a key."""
    findings: list[str] = field(default_factory=list)
    """Whole sentences for the user."""

    def set(self, key: str, value: Value, comment: str = "") -> None:
        self.values[key] = value
        self.comments[key] = comment

    def guess(self, key: str, value: Value, reason: str) -> None:
        """Set a key that the files do not settle."""
        self.set(key, value, f"a guess: {reason}")

    def remark(self, key: str, *lines: str) -> None:
        self.remarks[key] = lines

    def guessed_keys(self) -> list[str]:
        return [key for key in self.values if self.comments[key].startswith("a guess: ")]

    def say(self, finding: str) -> None:
        self.findings.append(printable(finding))

    def to_toml(self) -> str:
        tables = []
        for table, heading in _HEADINGS.items():
            if lines := [self._line(key) for key in self.values if key.rpartition(".")[0] == table]:
                tables.append("\n".join([heading, *lines, ""]))
        return "\n".join(tables)

    def _line(self, key: str) -> str:
        line = f"{key.rpartition('.')[2]} = {_written(self.values[key])}"
        comment = printable(self.comments[key])
        if key in self.remarks:
            return "".join(f"# {printable(text)}\n" for text in (comment, *self.remarks[key])) + line
        if not comment:
            return line
        return f"{line:{_COMMENT_COLUMN}} # {comment}" if len(line) <= 2 * _COMMENT_COLUMN else f"# {comment}\n{line}"


def _written(value: Value) -> str:
    """Spell a value in TOML. The keys of a mapping must be plain words."""
    if isinstance(value, str):
        return '"' + "".join(map(_escaped, value)) + '"'
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_written(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, Sequence):
        return "[" + ", ".join(map(_written, value)) + "]"
    return str(value).lower()


def _escaped(character: str) -> str:
    if character in '"\\':
        return "\\" + character
    return character if character.isprintable() else f"\\U{ord(character):08x}"
