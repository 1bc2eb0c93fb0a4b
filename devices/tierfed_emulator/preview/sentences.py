"""Saying in words what a sample is, and what the readers passed over."""

from collections.abc import Sequence

from tierfed.data.dataset import Remark
from tierfed.data.wording import listing
from tierfed.schema import Schema
from tierfed.scoring.metric import class_names

MOST_REMARKS = {"gaps": 5, "skipped rows": 100, "skipped file": 100}


def describe_samples(schema: Schema) -> list[str]:
    """Say what one sample is, and what is learnt from it."""
    sample = f"A sample is {list(schema.input)}"
    if schema.window:
        sample += f": a window of {schema.window:,} rows, with a stride of {schema.stride or schema.window:,}"
    if schema.rate:
        sample += f", at {schema.rate:g} readings a second"
    lines = [f"{sample}."]
    if schema.columns:
        lines.append(f"Input columns: {listing(schema.columns)}")
    if schema.time:
        lines.append(f"Time column: {schema.time}")
    lines += [f"Categories of {column}: {listing(words)}" for column, words in schema.categories.items()]
    return [*lines, _describe_task(schema)]


def _describe_task(schema: Schema) -> str:
    if schema.has_tokens:
        return f"The task is {schema.task} prediction, over {schema.outputs:,} tokens."
    if schema.task == "autoencoder":
        return f"An autoencoder learns without labels. Any but these marks an anomaly: {listing(schema.normal)}"
    if schema.task == "regression":
        ahead = f", for the next {schema.horizon:,} rows" if schema.horizon else ""
        return f"To predict{ahead}: {listing(schema.label or ['y'])}"
    if schema.task == "multi-label":
        return f"Labels, of which a sample may have several: {listing(label_names(schema))}"
    if schema.label_from:
        source = f", from each {schema.label_from}'s name"
    else:
        source = f", from the column {schema.label[0]}" if schema.label else ""
    return f"Classes{source}: {listing(label_names(schema))}"


def label_names(schema: Schema) -> tuple[str, ...]:
    """Name the classes or labels by which samples are counted. Some tasks have none."""
    if schema.task == "multi-label":
        return schema.labels or schema.label or class_names(schema)
    return class_names(schema) if schema.task in ("classification", "autoencoder") else ()


def list_remarks(remarks: Sequence[Remark], schema: Schema) -> list[str]:
    """Total each kind of remark, and quote the first few."""
    headings = {"gaps": "Gaps", "skipped rows": "Skipped rows", "skipped file": "Skipped files"}
    lines = []
    for kind, heading in headings.items():
        found = [remark for remark in remarks if remark.kind == kind]
        most = MOST_REMARKS[kind]
        if found:
            lines.append(f"{heading}: {sum(remark.number for remark in found):,}")
            lines += [f"  {remark.text}" for remark in found[:most]]
        if len(found) > most:
            lines.append(f"  and {len(found) - most:,} more like these")
    if lines:
        return lines
    return ["There are no gaps, and nothing was skipped." if schema.time and schema.window else "Nothing was skipped."]
