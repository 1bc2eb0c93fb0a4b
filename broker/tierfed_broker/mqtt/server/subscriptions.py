"""Who wants which topics, as a tree of levels, so that a message costs the same in a fleet of any size."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Who = TypeVar("Who", bound=Hashable)


def covers(allowed: str, wanted: str) -> bool:
    """Say whether a filter of plain levels and `+` takes in all that a topic or another filter names."""
    ours = allowed.split("/")
    theirs = wanted.split("/")
    if len(ours) != len(theirs):
        return False
    return all(our == their or (our == "+" and their != "#") for our, their in zip(ours, theirs, strict=True))


class Subscriptions(Generic[Who]):
    """A node in the tree of topic filters, with the subscribers whose filter ends here and the QoS of each."""

    __slots__ = ("_children", "_subscribers")

    def __init__(self) -> None:
        self._children: dict[str, Subscriptions[Who]] = {}
        self._subscribers: dict[Who, int] = {}

    def __bool__(self) -> bool:
        return bool(self._children or self._subscribers)

    def add(self, wanted: str, who: Who, qos: int) -> None:
        node = self
        for level in wanted.split("/"):
            node = node._children.setdefault(level, Subscriptions())
        node._subscribers[who] = qos

    def remove(self, wanted: str, who: Who) -> None:
        level, more, rest = wanted.partition("/")
        node = self._children[level]
        if more:
            node.remove(rest, who)
        else:
            del node._subscribers[who]
        if not node:
            del self._children[level]

    def match(self, topic: str) -> dict[Who, int]:
        """Find the subscribers to a topic, each once, with its highest QoS."""
        nodes = [self]
        ends = []
        for depth, level in enumerate(topic.split("/")):
            wild = depth > 0 or not level.startswith("$")  # No wildcard matches a first level that starts with `$`.
            ends += [node._children["#"] for node in nodes if wild and "#" in node._children]
            steps = (level, "+") if wild else (level,)
            nodes = [node._children[step] for node in nodes for step in steps if step in node._children]
        ends += nodes
        ends += [node._children["#"] for node in nodes if "#" in node._children]  # `a/#` matches `a` too.
        found: dict[Who, int] = {}
        for node in ends:
            for who, qos in node._subscribers.items():
                found[who] = max(qos, found.get(who, 0))
        return found
