"""What whoever runs a released file must know of its input and its output."""

import json
import textwrap
from collections.abc import Iterable

from tierfed.catalog import CATALOG
from tierfed.schema import Schema

_WIDTH = 116


def state_dict_notes(schema: Schema, file: str) -> tuple[str, ...]:
    """Tell the user of a state dict what to do around their module, if anything."""
    notes = []
    steps = []
    if any(schema.mean) or set(schema.std) != {1.0}:
        steps.append("give it (x - mean) / std, with 0 for a missing value")
    if any(schema.target_mean) or set(schema.target_std) != {1.0}:
        steps.append("take output * target_std + target_mean")
    if steps:
        note = f"Your module lacks the job's scaling, so with {file} {', and '.join(steps)}."
        notes.append(f'{note} The figures are under "data" in {CATALOG}.')
    if schema.learns_logits:
        notes.append(f"With {file} your module gives logits; their sigmoid is the prediction.")
    if schema.categories:
        notes.append(
            f'With {file}, give a word its place in its list under "categories" in {CATALOG}, counted from 0. '
            "Any other word has the next code."
        )
    if schema.codes:
        notes.append("Your module takes only codes that its tables have rows for; the other files take any.")
    return tuple(notes)


def legend(schema: Schema) -> str:
    """Return C comments that give the order of the columns, the codes of the words, and the outputs' meaning."""
    paragraphs = []
    if schema.categories:
        paragraphs.append(f"The input's columns are {_numbered(schema.columns or ())}.")
    for column, words in schema.categories.items():
        paragraphs.append(
            f"Column {_quoted(column)} takes these codes: {_numbered(words)}. "
            f"Give {len(words)} for any other word, and NAN for none."
        )
    if schema.labels:
        paragraphs.append(f"The outputs are the logits of {_numbered(schema.labels)}.")
    if schema.task == "multi-label":
        paragraphs.append("A label is on if its logit is 0 or more.")
    return "".join(f"\n{_comment(paragraph)}\n" for paragraph in paragraphs)


def _comment(paragraph: str) -> str:
    lines = textwrap.wrap(paragraph, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return "/* " + "\n * ".join(lines) + " */"


def _numbered(names: Iterable[str]) -> str:
    return ", ".join(f"{_quoted(name)}={number}" for number, name in enumerate(names))


def _quoted(name: str) -> str:
    """Quote a name as JSON does, without the characters that could end a comment or begin a trigraph."""
    return json.dumps(name).replace("*", "\\u002a").replace("??", "?\\u003f")
