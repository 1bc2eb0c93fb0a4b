"""A job: its tables, and the rules that span them. `jobfile` reads it from TOML."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, ModelWrapValidatorHandler, model_validator

from tierfed.card import FRONT, MAIN
from tierfed.job.compatibility import check_pairings
from tierfed.job.fields import Count, Many, Number, Portion, Positive, Table, TierName
from tierfed.job.presets import Method, implied_by
from tierfed.job.tables.compress import CompressTable
from tierfed.job.tables.data import DataTable
from tierfed.job.tables.emulation import EmulationTable, FaultTable, FleetTable
from tierfed.job.tables.energy import EnergyTable
from tierfed.job.tables.model import ModelTable
from tierfed.job.tables.operations import LimitsTable, SitesTable, VersionsTable
from tierfed.job.tables.personal import PersonalTable
from tierfed.job.tables.privacy import PrivacyTable
from tierfed.job.tables.round import RoundTable
from tierfed.job.tables.score import ScoreTable
from tierfed.job.tables.server import ServerTable
from tierfed.job.tables.slicing import SlicingTable
from tierfed.job.tables.split import SplitTable
from tierfed.job.tables.train import TrainTable
from tierfed.scoring.metric import METRICS, RECALL
from tierfed.util.names import suggest

MAX_TIERS = 8
MAX_GROUPS = 32


def _a_metric(text: str) -> str:
    if text in METRICS or (text.startswith(RECALL) and text != RECALL):
        return text
    raise ValueError(suggest(text, (*METRICS, f"{RECALL}LABEL")))


class GroupTable(Table):
    devices: Annotated[tuple[str, ...], Many, Field(min_length=1)]
    """Ids, or patterns such as `watch-*`."""
    model: ModelTable
    """The keys in which its model and task differ from `[model]`."""
    data: DataTable | None = None
    """In place of `[data]`."""


class Job(Table):
    """A job file's keys, as attributes. `load_job` makes one."""

    name: Annotated[str, Field(min_length=1, max_length=100)]
    """The job's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63), Number] = 0
    """Decides the first weights, the split, the cohorts and the batches."""
    rounds: Count = 50
    """Rounds to train."""
    forever: bool = False
    """The job starts its schedule again after each `rounds`, and keeps the model."""
    target: Portion | None = None
    """The rounds end early once the widest tier has this value of the `metric`."""
    metric: Annotated[str, AfterValidator(_a_metric)] | None = None
    """What `target`, promotion and `compare` go by: `"accuracy"`, `"balanced-accuracy"`, `"f1"`, `"auc"` or
    `"recall:LABEL"`. By default accuracy, or balanced accuracy where one class has four times the samples of another.
    """
    method: Method | None = None
    """A preset that follows its paper. Keys that you set override it."""
    model: ModelTable
    tiers: Annotated[dict[TierName, Positive], Field(min_length=1, max_length=MAX_TIERS)] = {
        "large": 1.0,
        "medium": 0.5,
        "small": 0.25,
    }
    """Each tier's name and width."""
    data: DataTable = DataTable()
    train: TrainTable = TrainTable()
    round: RoundTable = RoundTable()
    score: ScoreTable = ScoreTable()
    energy: EnergyTable = EnergyTable()
    server: ServerTable = ServerTable()
    slicing: SlicingTable = SlicingTable()
    compress: CompressTable = CompressTable()
    limits: LimitsTable = LimitsTable()
    versions: VersionsTable = VersionsTable()
    sites: SitesTable = SitesTable()
    personal: PersonalTable = PersonalTable()
    groups: Annotated[dict[TierName, GroupTable], Field(max_length=MAX_GROUPS)] = {}
    split: SplitTable = SplitTable()
    privacy: PrivacyTable = PrivacyTable()
    emulation: EmulationTable = EmulationTable()
    fleet: tuple[FleetTable, ...] = ()
    fault: tuple[FaultTable, ...] = ()

    folder: Path = Field(default=Path(), exclude=True)
    """Where the job file lies. Its paths are relative to this."""

    @model_validator(mode="wrap")
    @classmethod
    def _fill_in(cls, keys: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Fill in the implied defaults. They stay out of `model_fields_set`, which says what the user wrote."""
        if not isinstance(keys, dict):
            return validate(keys)
        job = validate(cls._with_implied(keys))
        for name in implied_by(keys):
            if isinstance(written := keys.get(name, {}), dict):
                getattr(job, name).model_fields_set.intersection_update(written)
        return job

    @staticmethod
    def _with_implied(keys: dict[str, Any]) -> dict[str, Any]:
        for name, defaults in implied_by(keys).items():
            if isinstance(table := keys.get(name, {}), dict):
                rival = {"epochs": None} if name == "train" and table.get("steps") else {}
                keys = keys | {name: defaults | rival | table}
        if isinstance(groups := keys.get("groups"), dict) and isinstance(model := keys.get("model"), dict):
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

    def group_of(self, device: str) -> str:
        """The name of its model in the card."""
        groups = self.groups.items()
        return next((name for name, one in groups if any(fnmatchcase(device, p) for p in one.devices)), MAIN)

    def for_group(self, name: str) -> "Job":
        """With that group's model and data as its only ones."""
        group = self.groups.get(name)
        own = {"model": group.model, "data": group.data or self.data} if group else {}
        return self.model_copy(update=own | {"groups": {}})

    def into_cycle(self, rounds: int) -> int:
        """The rounds that count toward the schedules."""
        return rounds % self.rounds if self.forever else rounds

    @property
    def scored(self) -> bool:
        """Whether anything follows HeteRo-Select's score."""
        rules = self.round
        return rules.selection == "hetero-select" or rules.weighting == "score" or self.score.density or self.score.lr

    def locate(self, path: Path | str) -> Path:
        """Find a path that the job file names."""
        return self.folder / Path(str(path).replace("\\", "/")).expanduser()


def _with_model(group: Any, base: dict[str, Any]) -> Any:
    """Keys that belong to another `build` or task do not carry over."""
    if not (isinstance(group, dict) and isinstance(own := group.get("model", {}), dict)):
        return group
    belonging = {
        "build": ("args", "checkpoint", "freeze"),
        "task": ("classes", "outputs", "vocabulary", "mask_rate", "positions", "quantile", "loss"),
    }
    dropped = {
        key for owner, keys in belonging.items() if own.get(owner, base.get(owner)) != base.get(owner) for key in keys
    }
    return group | {"model": {key: value for key, value in base.items() if key not in dropped} | own}
