"""Tuning with the same number of trials for every method."""

from collections.abc import Callable, Mapping, Sequence
from math import inf

Choice = dict[str, object]


def search(axes: Mapping[str, Sequence[object]], trials: int, cost: Callable[[Choice, float], float]) -> Choice:
    """Start from the first value of each key, change one at a time, and keep what helps.

    `cost` is also given the best so far, beyond which it may stop counting.
    """
    best = {key: values[0] for key, values in axes.items()}
    least = cost(best, inf)
    tried = [best]
    for place in [*range(1, max(3, *map(len, axes.values()))), 0] * trials:
        for key, values in axes.items():
            if (choice := best | {key: values[place % len(values)]}) not in tried and len(tried) < trials:
                tried.append(choice)
                if (used := cost(choice, least)) < least:
                    best = choice
                    least = used
    return best


def described(choice: Choice) -> str:
    return ", ".join(f"{key.split('.')[-1]} {value}" for key, value in choice.items())
