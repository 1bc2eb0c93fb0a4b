"""Counting samples by their holder and their class."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from tierfed.data import Dataset
from tierfed.data.lazy import blocks
from tierfed.data.wording import listing
from tierfed.schema import Schema
from tierfed.util.arrays import Indices
from tierfed.util.names import in_number_order
from tierfed_emulator.preview.layout import aligned, shortened
from tierfed_emulator.preview.sentences import label_names

MOST_HOLDERS = 40
MOST_CLASSES = 12


def by_owner(data: Dataset) -> dict[str, Dataset]:
    """Return each owner's samples, with its unlabelled ones. Data that names no owners gives nothing."""
    labelled = _rows_by_owner(data)
    unlabelled = _rows_by_owner(data.unlabelled) if data.unlabelled else {}
    shares = {}
    for owner in sorted(labelled.keys() | unlabelled.keys(), key=in_number_order):
        shares[owner] = data.take(labelled.get(owner, slice(0)))
        if data.unlabelled and owner in unlabelled:
            shares[owner] = replace(shares[owner], unlabelled=data.unlabelled.take(unlabelled[owner]))
    return shares


def _rows_by_owner(data: Dataset) -> dict[str, Indices]:
    if data.owners is None or not len(data):
        return {}
    owners, counts = np.unique(data.owners[:], return_counts=True)
    rows = np.split(np.argsort(data.owners[:], kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(map(str, owners), rows, strict=True))


def holder_table(heading: str, shares: Mapping[str, Dataset], whole: Dataset, schema: Schema) -> list[str]:
    """Tabulate the samples of each holder and of the whole, with a column for each of the commonest classes."""
    names = label_names(schema) if schema.task != "autoencoder" or whole.y.any() else ()
    totals = _class_counts(whole, schema) if names else np.zeros(0, np.int64)
    columns = np.sort(np.argsort(-totals, kind="stable")[:MOST_CLASSES])
    shown = dict(islice(shares.items(), MOST_HOLDERS))
    owners = {name: _sole_owner(share) for name, share in shown.items()}
    has_owners = any(owner not in ("", name) for name, owner in owners.items())

    def row(name: str, owner: str, data: Dataset) -> list[str]:
        counts = [len(data)]
        if whole.unlabelled:
            counts.append(data.count_unlabelled())
        if names:
            counts += _class_counts(data, schema)[columns].tolist()
        holder = [name, owner] if has_owners else [name]
        return [*map(shortened, holder), *(f"{count:,}" for count in counts)]

    holder = [heading, "Owner"] if has_owners else [heading if shares else ""]
    kinds = ["Samples", "No label"] if whole.unlabelled else ["Samples"]
    rows = [[*holder, *kinds, *(shortened(names[column]) for column in columns)]]
    rows += [row(name, owners[name], share) for name, share in shown.items()]
    rows.append(row("All", "", whole))
    lines = aligned(rows, len(holder)) if shares or names else []
    if sizes := [len(share) for share in islice(shares.values(), MOST_HOLDERS, None)]:
        lines.append(f"  {len(sizes):,} more {heading.lower()}s hold from {min(sizes):,} to {max(sizes):,} samples.")
    if rarer := np.delete(totals, columns).tolist():
        lines.append(f"  {len(rarer):,} more classes have from {min(rarer):,} to {max(rarer):,} samples.")
    if absent := [name for name, total in zip(names, totals, strict=True) if not total]:
        lines.append(f"  There are no samples of {listing(absent)}.")
    return lines


def _class_counts(data: Dataset, schema: Schema) -> Indices:
    if schema.task == "multi-label":
        return np.asarray((data.y > 0.5).sum(axis=0))
    return np.bincount(data.y, minlength=len(label_names(schema)))


def _sole_owner(share: Dataset) -> str:
    """Name the owner of a share's samples, if they all have the same one."""
    data = share if len(share) or share.unlabelled is None else share.unlabelled
    if data.owners is None or not len(data):
        return ""
    first = data.owners[0]
    return str(first) if all((block == first).all() for block in blocks(data.owners)) else ""
