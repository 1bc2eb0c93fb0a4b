"""What a gateway knows about its job and its fleet. It is saved as it stands, and `status --json` prints it."""

from bisect import bisect_left
from typing import Literal

from msgspec import Struct, field, json

from tierfed.protocol.messages import Report
from tierfed.scoring import Score
from tierfed.scoring.metric import RECALL, Metric
from tierfed.screening.findings import Severity
from tierfed.screening.guesses import Lead
from tierfed.screening.survey import Survey
from tierfed_broker.state.estimates import Estimate
from tierfed_broker.state.privacy_ledger import PrivacyLedger
from tierfed_broker.state.settings import Settings

Scores = dict[str, float | None]
"""A figure for each tier. None is unknown."""
TaskState = Literal["working", "uploading", "arrived", "failed"]


class Doubt(Struct, kw_only=True):
    """What follows from a device's being suspect."""

    severity: Severity
    recheck: int
    """The round from which a device that is kept out gets another task, to see whether it has been mended."""
    swapped: tuple[int, ...] = ()
    """The labels that look swapped, if that is the cause."""


class DeviceStatus(Struct, kw_only=True):
    online: bool = True
    tier: str | None = None
    updates: int = 0
    """Updates of its own that are in the model."""
    model: str | None = None
    """The tier of the finished model that it has fetched."""
    battery_min: float | None = None
    battery_min_training: float | None = None
    """The lowest charge that its training or uploads left. Only an emulator knows this and the next two."""
    joules: float | None = None
    battery_joules: float | None = None
    reason: str | None = None
    """Why it was last passed over."""
    reason_round: int | None = None
    refused: int = 0
    """Its messages and updates that were refused."""
    error: str | None = None
    """What last went wrong with it."""
    clipped: int = 0
    """Its updates that were longer than the fleet's, and were shortened."""
    agreement: float = 0.0
    """Under a robust rule, its updates' recent cosine with the others'."""
    strikes: int = 0
    """Its bad updates in a row."""
    quarantine: str | None = None
    """Why it is in quarantine, while it is."""
    quarantine_ends: float | None = None
    """In the job's `seconds`."""
    suspect: str | None = None
    """Why its data or its updates look wrong."""
    doubt: Doubt | None = None
    leads: tuple[Lead, ...] = ()
    """The evidence so far that some of its labels are swapped."""
    trusted: bool = False
    """An order has overruled the doubt about it."""
    excluded: bool = False
    """By an order. The job's `round.exclude` is apart from this."""
    last_used: str | None = None
    """The last of its tasks whose result was used."""
    trained: int = 0
    """The last round that has an update of its own."""
    loss: float | None = None
    """Its training loss in that round, or its answer to a later poll."""
    chosen: int = 0
    """The rounds for which it was chosen."""
    last_chosen: int = 0
    score: float | None = None
    """HeteRo-Select's, when it was last chosen."""
    density: float | None = None
    """Of its last training task, as are the `bits`."""
    bits: int | None = None
    group: str | None = None
    """Its name in the job's `[groups]`."""
    own: Score | None = None
    """Of its personal model, on the samples that it holds out."""
    split: bool = False
    """It is too small for its tier, and the gateway runs the later layers for it."""
    key_bytes: int | None = None
    """Under secure aggregation, the keys and shares of its last round, both ways, with their messages."""
    exposure: float = 0.0
    """Under differential privacy, the sum of `1 / noise**2` over its rounds that no sampling hid."""
    waited: int = 0
    """Draws for which it was eligible since it was last chosen."""
    wakes: float | None = None
    """While it sleeps, when it will be back, in the job's `seconds`."""
    day: int = 0
    bytes_that_day: int = 0
    estimate: Estimate = field(default_factory=Estimate)
    report: Report = field(default_factory=Report)
    """Its last report, as the protocol has it: unknown readings are left out of the JSON."""


class Forecast(Struct, kw_only=True):
    """What the job still needs, finishing included."""

    rounds: int
    seconds: float
    joules: float | None
    """None if a device has no profile."""


class RoundStatus(Struct, kw_only=True):
    """One finished round. Seconds, bytes and joules are running totals."""

    round: int
    seconds: float
    bytes_up: int
    bytes_down: int
    joules: float | None
    loss: float | None
    """The devices' mean training loss."""
    accuracy: Scores
    rmse: Scores
    metric: Scores = {}
    """Each tier's value of the job's metric, where that is neither of those."""
    devices: list[str]
    tiers: list[str] = []
    """What each of those devices trained."""
    battery_joules: float | None = None
    priced: float | None = None
    """The joules at which the gateway priced this round's tasks."""
    utility: float = 0.0
    """The sum of its updates' samples times their loss."""
    values: int = 0
    """A running total of the entries in the updates that were accepted."""
    forecast: Forecast | None = None

    def merit(self, tier: str) -> float | None:
        """Return the tier's value of the job's metric, if that is one in which more is better."""
        return self.metric.get(tier, self.accuracy[tier])


class Traffic(Struct, kw_only=True):
    """Parts of `bytes_up` and `bytes_down`."""

    updates: int = 0
    """The update blobs that were accepted, with their label masks."""
    updates_float32: int = 0
    """What those would have taken uncompressed."""
    values: int = 0
    """The entries in those blobs."""
    norm: int = 0
    reports: int = 0
    weights: int = 0
    graphs: int = 0
    """Graphs and the card."""
    models: int = 0
    """Finished models that were handed out."""
    activations: int = 0
    """Split learning's exchanges, both ways."""
    keys: int = 0
    """Secure aggregation's exchanges, both ways, without the masked words."""


class TierStatus(Struct, kw_only=True):
    width: float
    parameters: int
    version: int | None = None
    """The round of its newest usable model. One with batch norm is usable once it has its statistics."""
    score: Score = Score()
    """Of that model, or of the newest one that was scored."""
    evaluated: int = 0
    """The version that devices were last asked to score."""
    seconds: float | None = None
    """What its slowest task of a round has lately taken."""
    influence: float = 0.0
    """The sum, over its updates, of each one's length times its weight in the average."""
    scored: int | None = None
    """The version that `score` is of."""
    promoted: int | None = None
    """The round of its model that devices are offered, and that `models/` holds."""
    promoted_score: Score = Score()
    """That model's own, on the newest data on which it was scored."""
    rescored: int = 0
    """The round after which the promoted model was last scored again."""
    decline: float = 0.0
    """How much worse the promoted models have become, one after another, since the best of them."""
    withheld: str | None = None
    """Why a child gateway's parent will not promote the newest model."""
    first_score: Score | None = None
    """Of a checkpoint, before round 1."""


class Candidacy(Struct, kw_only=True):
    """One tier's model in a version."""

    round: int
    score: Score
    held_back: str | None = None
    """Why it was not promoted, or was withdrawn."""


class Version(Struct, kw_only=True):
    """The models as they stood when the job, or a cycle of it, ended."""

    round: int
    seconds: float
    tiers: dict[str, Candidacy]


class TaskStatus(Struct, kw_only=True):
    tier: str
    state: TaskState
    reason: str | None = None


class OpenRound(Struct, kw_only=True):
    title: str
    """Such as "round 12" or "finishing small"."""
    quorum: int
    seconds_left: float
    """To the last of its deadlines."""
    tasks: dict[str, TaskStatus]


class Savings(Struct, kw_only=True):
    """The training tasks so far, against giving each the widest tier in float32 both ways. Energy is an estimate,
    over the devices that have a profile.
    """

    plain_bytes: int = 0
    """To set against `bytes_up` and `bytes_down` together."""
    joules: float = 0.0
    plain_joules: float = 0.0


class Parent(Struct, kw_only=True):
    """How a child gateway stands with its parent."""

    server: str
    online: bool = False
    version: int | None = None
    """The parent's round from which the model last started."""
    alone: int = 0
    """Rounds that it has trained by itself since then."""
    done: bool = False
    token: str | None = None
    """The parent's run."""
    holdout: float = 0.0
    awaited: str | None = None
    """The parent's task whose sums it has sent, until it hears whether they were used."""


class Status(Struct, kw_only=True):
    """What `tierfed status --json` prints, as attributes."""

    name: str
    run: str
    """Tells this run from any other, so that devices know when to drop their residuals."""
    bundle: str
    """The digest of the bundle's columns, labels, training graphs and first weights."""
    era: str = ""
    """Changes with a rollback or a restored backup, after which a device's residual belongs to another model."""
    starts: int = 0
    launched: str | None = None
    """Tells the bundle and settings that the broker was last started with."""
    switched: bool = False
    """An order has changed them since."""
    settings: Settings = field(default_factory=Settings)
    bundles: int = 0
    """How often the stored bundle has been written."""
    test: str | None = None
    """Where the gateway's test data lies."""
    phase: Literal["waiting", "training", "finishing", "measuring", "paused", "done", "failed", "stopped"] = "waiting"
    note: str | None = None
    """What the gateway is waiting for, or why it failed."""
    connected: bool = True
    """False while it has lost its MQTT server."""
    paused: bool = False
    """No task is given. `phase` follows once the open round has closed."""
    rounds: int = 0
    rounds_planned: int
    """For a job that runs `forever`, the end of the present cycle."""
    forever: bool = False
    current: OpenRound | None = None
    """Only a running gateway knows this."""
    reached: int | None = None
    """The round whose widest tier first met the job's target."""
    forecast: Forecast | None = None
    rounds_failed: int = 0
    """Attempts that closed without a quorum."""
    polled: int = 0
    """The last round before which the devices were asked for their loss."""
    kept: int = 0
    """The last round after which devices put their personal models together."""
    closing: int = 0
    """The stages done since the last of the job's rounds."""
    opening: int = 0
    """The stages done before round 1, to score a checkpoint."""
    metric: str | None = None
    """What the target and promotion go by."""
    classes: tuple[str, ...] = ()
    """The name of each row of a confusion matrix."""
    scored_by: Literal["gateway", "devices"] | None = None
    accuracy: Scores
    rmse: Scores
    """Root mean squared error, for a regression."""
    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0.0
    joules: float | None = None
    """What training and radio added to the fleet's idling."""
    battery_joules: float | None = None
    """The part of that which neither mains nor spare sunshine covered."""
    refused: int = 0
    dropped: int = 0
    """Messages that were turned away unread: too many, too large, or from a revoked device."""
    clipped: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    lengths: dict[str, float] = {}
    """Of the latest devices' updates, for clipping."""
    longest_usual: float = 0.0
    """The greatest that their median has been."""
    surveys: dict[str, Survey] = {}
    """The latest devices' summaries of their inputs."""
    savings: Savings = field(default_factory=Savings)
    parent: Parent | None = None
    personal: bool = False
    """Each device has a model of its own, and the gateway has none."""
    privacy: PrivacyLedger | None = None
    versions: list[Version] = field(default_factory=list)
    """Those that are kept, oldest first."""
    tiers: dict[str, TierStatus]
    devices: dict[str, DeviceStatus] = field(default_factory=dict)
    history: list[RoundStatus] = field(default_factory=list)

    @property
    def token(self) -> str:
        """What devices know as the run."""
        return f"{self.run}.{self.era}" if self.era else self.run

    def entry(self, round: int) -> RoundStatus | None:
        """None once that round has been thinned out of the history."""
        at = bisect_left(self.history, round, key=lambda one: one.round)
        return self.history[at] if at < len(self.history) and self.history[at].round == round else None

    @property
    def measure(self) -> Metric:
        """The job's metric, as far as the scores so far have settled it."""
        name = self.metric or ("accuracy" if all(value is None for value in self.rmse.values()) else "rmse")
        label = name.removeprefix(RECALL).strip()
        return Metric(name, self.classes.index(label) if name.startswith(RECALL) and label in self.classes else None)

    def held_back(self, tier: str) -> str:
        """Say why a tier has no promoted model."""
        candidacy = self.versions[-1].tiers.get(tier) if self.versions else None
        return (candidacy and candidacy.held_back) or "it has not been promoted yet"

    def add_entry(self, entry: RoundStatus, most: int) -> None:
        """Beyond `most`, every other one of the older half goes, so a long history is sparser the further back."""
        self.history.append(entry)
        if len(self.history) > most:
            half = len(self.history) // 2
            older = [one for at, one in enumerate(self.history[:half]) if at % 2 == 0 or one.round == self.reached]
            self.history[:half] = older

    def to_json(self) -> str:
        return json.encode(self).decode()
