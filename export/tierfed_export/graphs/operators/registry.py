"""The table of rules. An operator that has none is decomposed into simpler ones, where torch knows how.

A rule takes the builder, the shape and type of its first result, and then the operator's own arguments.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tierfed_export.graphs.builder import Value

Rule = Callable[..., Value | Sequence[Value | None]]
_R = TypeVar("_R", bound=Rule)

RULES: dict[str, Rule] = {}


class Unsupported(Exception):
    """A rule cannot write this use of its operator. The message completes "the layer uses ..."."""

    def __init__(self, what: str, fix: str = "rewrite it with the layers and operations in docs/models.md") -> None:
        super().__init__(what)
        self.fix = fix


def rule(*operators: str) -> Callable[[_R], _R]:
    """Register the decorated function as the rule for these ATen operators."""

    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register
