"""Writing a task into a draft, with the zoo's model for it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod

from tierfed.data.labels import meaning, present, sorted_names
from tierfed.data.wording import listing
from tierfed.schema import Schema
from tierfed.starter.guessing.draft import Draft, Value

MOST_NUMBERED_CLASSES = 1000
FEW_CLASSES = 20
"""Whole numbers with more different values than this are classes only if they count from 0 or 1."""
SHORTEST_SIGNAL = 16
"""A shorter window leaves too little for the zoo's convolutions to pool."""
LONG_SIGNAL = 512
ANY_SCHEMA = Schema(task="classification", input=(1,), outputs=2, window=1, stride=1)
"""A schema with which to look at files, before their own is known. Its window allows a log's size."""


def use_model(draft: Draft, name: str, shape: Sequence[int], axes: str, width: float = 1.0, **args: Value) -> None:
    """Name a model of the zoo, its input, and three tiers from this width down."""
    draft.set("model.build", f"tierfed_export.zoo:{name}")
    draft.set("model.input", list(shape), axes)
    if args:
        draft.set("model.args", args)
    for tier, share in (("large", 1), ("medium", 0.5), ("small", 0.25)):
        draft.set(f"tiers.{tier}", width * share)


def use_sensor(draft: Draft, shape: Sequence[int], axes: str, **args: Value) -> None:
    """Use the zoo's model for signals, at half its width if they are long."""
    use_model(draft, "sensor", shape, axes, 1.0 if max(shape) < LONG_SIGNAL else 0.5, **args)


def class_names(spellings: Iterable[str], schema: Schema = ANY_SCHEMA) -> list[str]:
    """Return one spelling of each different label, without those that stand for none."""
    return list(sorted_names(present(Counter(spellings), schema)))


def are_quantities(names: Sequence[str]) -> bool:
    """Say whether the different values of a label are measurements, and not classes."""
    numbers = [meant for meant in map(meaning, names) if isinstance(meant, float)]
    if 2 * len(numbers) <= len(names):
        return False
    if not all(number.is_integer() for number in numbers):
        return True
    are_counted = min(numbers) in (0, 1) and max(numbers) - min(numbers) == len(numbers) - 1
    return len(numbers) > (MOST_NUMBERED_CLASSES if are_counted else FEW_CLASSES)


def classify(draft: Draft, names: Sequence[str]) -> None:
    draft.set("model.classes", len(names), listing(names, 10))
    draft.say(f"There are {len(names):,} classes: {listing(names)}.")


def regress(draft: Draft, outputs: int | Sequence[int]) -> None:
    draft.set("model.task", "regression")
    if outputs != 1:
        draft.set("model.outputs", outputs)
    draft.say("The label is a quantity, so the task is a regression.")


def mark_labels(draft: Draft, count: int) -> None:
    draft.set("model.task", "multi-label")
    draft.set("model.classes", count)
    draft.say(f"Each of {count:,} labels is 0 or 1, so the task is multi-label.")


def find_anomalies(draft: Draft, shape: Sequence[int], axes: str, labels: Counter[str] | None = None) -> None:
    """Use an autoencoder. `labels` counts any that the data has after all, of which the commonest is normal."""
    size = prod(shape)
    code = max(1, min(size // 3, 8 if size < 1000 else 16))
    use_model(draft, "autoencoder", shape, axes, code=code)
    draft.guess("model.task", "autoencoder", "with no classes to tell apart, it learns what is normal")
    names = class_names(labels or ())
    if labels and names and set(map(meaning, ANY_SCHEMA.normal)).isdisjoint(map(meaning, names)):
        draft.guess(
            "data.normal", [present(labels, ANY_SCHEMA).most_common(1)[0][0]], "the labels that mark no anomaly"
        )
    found = "There is only one class to train on" if len(names) == 1 else "There are no labels to train on"
    draft.say(f"{found}, so an autoencoder learns what is normal, and flags anomalies.")
