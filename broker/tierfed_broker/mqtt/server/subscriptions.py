"""Who wants which topics, as a tree of levels, so that a message costs the same in a fleet of any size."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Who = TypeVar("Who", bound=Hashable)


def covers(allowed: str, wanted: str) -> bool:
    """Whether a filter of plain levels and `+` takes in all that a topic or another filter names."""
    ours = allowed.split("/")
    theirs = wanted.split("/")
    if len(ours) != len(theirs):
        return False
    return all(one == other or (one == "+" and other != "#") for one, other in zip(ours, theirs, strict=True))


class Subscriptions(Generic[Who]):
    __slots__ = ("_below", "_here")

    def __init__(self) -> None:
        self._below: dict[str, Subscriptions[Who]] = {}
        self._here: dict[Who, int] = {}

    def __bool__(self) -> bool:
        return bool(self._below or self._here)

    def add(self, wanted: str, who: Who, qos: int) -> None:
        node = self
        for level in wanted.split("/"):
            node = node._below.setdefault(level, Subscriptions())
        node._here[who] = qos

    def remove(self, wanted: str, who: Who) -> None:
        level, more, rest = wanted.partition("/")
        node = self._below[level]
        if more:
            node.remove(rest, who)
        else:
            del node._here[who]
        if not node:
            del self._below[level]

    def match(self, topic: str) -> dict[Who, int]:
        """Each subscriber once, with its highest QoS."""
        nodes = [self]
        ends = []
        for depth, level in enumerate(topic.split("/")):
            wild = depth > 0 or not level.startswith("$")
            ends += [node._below["#"] for node in nodes if wild and "#" in node._below]
            steps = (level, "+") if wild else (level,)
            nodes = [node._below[step] for node in nodes for step in steps if step in node._below]
        found: dict[Who, int] = {}
        for node in (*ends, *nodes, *(node._below["#"] for node in nodes if "#" in node._below)):
            for who, qos in node._here.items():
                found[who] = max(qos, found.get(who, 0))
        return found
