"""Every key and table of a job file, with its type and default."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from tierfed.job.fields import Count, Many, Number, Portion, Positive, Table, TierName
from tierfed.job.presets import Method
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
    """Accept the name of a metric, or raise ValueError with the nearest one."""
    if text in METRICS or (text.startswith(RECALL) and text != RECALL):
        return text
    raise ValueError(suggest(text, (*METRICS, f"{RECALL}LABEL")))


class GroupTable(Table):
    """A `[groups.NAME]` table names devices that have a model and a task of their own."""

    devices: Annotated[tuple[str, ...], Many, Field(min_length=1)]
    """The group's devices, by id or by a pattern such as `watch-*`."""
    model: ModelTable
    """The keys in which its model and task differ from `[model]`."""
    data: DataTable | None = None
    """The group's own data keys, in place of `[data]`."""


class JobKeys(Table):
    """A job's keys, each checked within its own table. `Job` adds implied defaults and the rules that span tables."""

    name: Annotated[str, Field(min_length=1, max_length=100)]
    """The job's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63), Number] = 0
    """The seed decides the first weights, the split, the cohorts and the batches."""
    rounds: Count = 50
    """The number of rounds to train."""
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

    @property
    def scored(self) -> bool:
        """Whether anything follows HeteRo-Select's score."""
        rules = self.round
        return rules.selection == "hetero-select" or rules.weighting == "score" or self.score.density or self.score.lr
