"""A checked job: its keys with their implied defaults, and the rules that span tables. `loader` reads it from TOML."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from pydantic import ModelWrapValidatorHandler, model_validator

from tierfed.card import FRONT, MAIN
from tierfed.job.compatibility import check_pairings
from tierfed.job.keys import JobKeys
from tierfed.job.presets import implied_by
from tierfed.util.names import suggest


class Job(JobKeys):
    """A job says what to train and how. Its attributes are the job file's keys, and `load_job` makes one."""

    @model_validator(mode="wrap")
    @classmethod
    def _fill_in(cls, keys: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Fill in the implied defaults. They stay out of `model_fields_set`, which says what the user wrote."""
        if not isinstance(keys, dict):
            return validate(keys)
        job = validate(cls._with_implied(keys))
        for name in implied_by(keys):
            written = keys.get(name, {})
            if isinstance(written, dict):
                getattr(job, name).model_fields_set.intersection_update(written)
        return job

    @staticmethod
    def _with_implied(keys: dict[str, Any]) -> dict[str, Any]:
        """Return the keys with the implied defaults under them, and with each group's model completed."""
        for name, defaults in implied_by(keys).items():
            table = keys.get(name, {})
            if isinstance(table, dict):
                if name == "train" and table.get("steps"):
                    defaults = defaults | {"epochs": None}  # The user's steps replace a preset's epochs.
                keys = keys | {name: defaults | table}
        groups = keys.get("groups")
        model = keys.get("model")
        if isinstance(groups, dict) and isinstance(model, dict):
            keys = keys | {"groups": {name: _with_model(group, model) for name, group in groups.items()}}
        return keys

    @model_validator(mode="after")
    def _tiers_are_consistent(self) -> Self:
        if len(set(self.tiers.values())) < len(self.tiers):
            raise ValueError("two tiers have the same width; give each its own, or remove one")
        for entry in self.fleet:
            if entry.tier is not None and entry.tier not in self.tiers:
                raise ValueError(f"fleet.tier is {entry.tier!r}, but the tiers are {', '.join(self.tiers)}")
        for name in self.round.shares:
            if name not in self.tiers:
                raise ValueError(f"round.shares names {name!r}, which is no tier; {suggest(name, self.tiers)}")
        if self.round.shares and len(self.round.shares) < len(self.tiers):
            raise ValueError(f"round.shares needs a share for each of {', '.join(self.tiers)}")
        if self.split.tier not in (None, *self.tiers):
            raise ValueError(f"split.tier is {self.split.tier!r}, but the tiers are {', '.join(self.tiers)}")
        if taken := self.groups.keys() & {MAIN, FRONT}:
            raise ValueError(f"a group cannot be called {taken.pop()!r}; devices in no group train [model]")
        return self

    @model_validator(mode="after")
    def _methods_can_combine(self) -> Self:
        check_pairings(self)
        return self

    @property
    def is_personal(self) -> bool:
        """Whether each device ends with a model of its own."""
        return bool(self.personal.share != "all" or self.personal.merge != "average" or self.groups)

    @property
    def asks_for_tiers(self) -> bool:
        """Whether the job lists its tiers, or pins a device to any but the first."""
        first = next(iter(self.tiers))
        return "tiers" in self.model_fields_set or any(entry.tier not in (None, first) for entry in self.fleet)

    def group_of(self, device: str) -> str:
        """Return the name that the device's model has in the card."""
        for name, group in self.groups.items():
            if any(fnmatchcase(device, pattern) for pattern in group.devices):
                return name
        return MAIN

    def for_group(self, name: str) -> "Job":
        """Return the job with that group's model and data as its only ones."""
        group = self.groups.get(name)
        own = {"model": group.model, "data": group.data or self.data} if group else {}
        return self.model_copy(update=own | {"groups": {}})

    def into_cycle(self, rounds: int) -> int:
        """Return how many of these rounds count toward the schedules, which start again if the job runs forever."""
        return rounds % self.rounds if self.forever else rounds

    def locate(self, path: Path | str) -> Path:
        """Find a path that the job file names."""
        return self.folder / Path(str(path).replace("\\", "/")).expanduser()


def _with_model(group: Any, base: dict[str, Any]) -> Any:
    """Return a group with its model completed from `[model]`.

    Keys that belong to another `build` or task do not carry over.
    """
    if not isinstance(group, dict):
        return group
    own = group.get("model", {})
    if not isinstance(own, dict):
        return group
    belonging = {
        "build": ("args", "checkpoint", "freeze"),
        "task": ("classes", "outputs", "vocabulary", "mask_rate", "positions", "quantile", "loss"),
    }
    inherited = dict(base)
    for owner, keys in belonging.items():
        if owner in own and own[owner] != base.get(owner):
            for key in keys:
                inherited.pop(key, None)
    return group | {"model": inherited | own}
