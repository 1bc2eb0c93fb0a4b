"""The job's tables for the gateway: who trains and how much, and how their updates are merged."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from tierfed.keys import Bits, Count, DeviceId, Many, NonNegative, Number, Portion, Positive, Share, Table, Windows
from tierfed.names import suggest

BelowOne = Annotated[float, Field(ge=0, lt=1), Number]
Celsius = Annotated[float, Field(ge=-60, le=150), Number]
FEWEST_HOLDERS = 5
"""For a median or a trimmed mean."""
SELECTIONS = ("battery", "random", "stratified", "oort", "hetero-select", "fedcg", "poisson")


def names_a_function(text: str) -> bool:
    place, _, name = text.rpartition(":")
    is_place = place.endswith(".py") or all(part.isidentifier() for part in place.split("."))
    return is_place and place.isprintable() and name.isidentifier()


def _a_selection(text: str) -> str:
    if text in SELECTIONS or names_a_function(text):
        return text
    own = 'write your own as "policy.py:name" or "package.module:name"'
    raise ValueError(own if ":" in text or "." in text else f"{own}, or name one of ours; {suggest(text, SELECTIONS)}")


class RoundTable(Table):
    devices: Count = 10
    """The cohort: how many devices train in a round."""
    selection: Annotated[str, AfterValidator(_a_selection)] = "battery"
    """How the cohort is drawn: `"battery"`, `"random"`, `"stratified"`, `"oort"`, `"hetero-select"`, `"fedcg"`,
    `"poisson"`, or your own policy as `file.py:name` or `package.module:name`.
    """
    reserve: BelowOne = 0.2
    """Training never takes a battery below this share of its charge."""
    quorum: Count | None = None
    """The fewest updates that make a round. By default half of the devices chosen, rounded up."""
    deadline: Annotated[Positive, Field(le=1e7)] = 120.0
    """Seconds after which a round closes."""
    interval: Annotated[NonNegative, Field(le=1e7)] = 0.0
    """The least seconds from the start of one round to the start of the next."""
    pace: Positive | None = None
    """Seconds that a task is planned to take. By default, and at most, 70% of the deadline."""
    keep_up: Portion = 1.0
    """Slower devices take fewer steps, to end with the quickest such share of the cohort."""
    close_at: Portion = 1.0
    """A round closes once this share of the expected work has arrived."""
    per_tier: Annotated[int, Field(ge=0), Number] = 1
    """It does not close early while a tier with fewer updates than this may still send one."""
    over_select: Annotated[float, Field(ge=1, le=10), Number] = 1.0
    """So many times `devices` are chosen, and the round closes with the first `devices` updates."""
    max_wait: Count | None = None
    """Under `"battery"`, a device goes first after so many draws without it. By default four times its fair wait."""
    exclude: Annotated[tuple[DeviceId, ...], Many] = ()
    """Devices that are never chosen."""
    weighting: Literal["samples", "equal", "work", "fednova", "score"] = "samples"
    """An update's weight in the average."""
    shares: dict[str, Positive] = {}
    """Each tier's fixed share of the average, in place of the sum of its updates' weights."""
    masked_rows: bool = True
    """Average each output row of the last layer over only the devices that have its label."""
    report_every: Annotated[float, Field(ge=0.1, le=86400), Number] = 30.0
    """Seconds between a device's reports."""
    report_slowdown: Annotated[Count, Field(le=1000)] = 10
    """While nothing changes, a device sends only one report in so many."""
    evaluate_every: Count | None = None
    """Rounds between scores."""

    @model_validator(mode="after")
    def _quorum_can_be_met(self) -> Self:
        if self.quorum and self.quorum > self.devices:
            raise ValueError(f"a quorum of {self.quorum} cannot be met by {self.devices} devices; lower it")
        return self

    @property
    def has_own_policy(self) -> bool:
        return self.selection not in SELECTIONS


class ScoreTable(Table):
    loss: NonNegative = 1.0
    """The weight of a device's loss in HeteRo-Select's score."""
    diversity: NonNegative = 0.3
    """Of how far its last update points from the fleet's recent direction."""
    fairness: NonNegative = 0.2
    """Of how seldom it has been chosen."""
    staleness: NonNegative = 0.2
    """Of how long ago it was last chosen."""
    speed: NonNegative = 0.0
    """Of how soon it would end its task, against others of its tier. The paper has no such term."""
    poll: Annotated[int, Field(ge=0, le=1000), Number] = 0
    """Batches on which every eligible device takes the loss before each round. With 0, its last loss stands."""
    loss_cap: NonNegative = 3.0
    """A loss counts up to this many times its tier's median; 0 sets no limit."""
    temperature: Annotated[float, Field(ge=0.01), Number] = 1.0
    """A device's odds are `exp(score / temperature)`."""
    cooling: BelowOne = 0.5
    """The share by which the temperature has fallen in the last round."""
    energy: bool = True
    """Those odds multiply the odds of `"battery"` selection, and its other rules hold."""
    floor: Share = 0.05
    """The least score that counts toward a weight, a density or a learning rate."""
    density: bool = False
    """Each device's density is in proportion to its score."""
    lr: bool = False
    """Each device's learning rate is multiplied by 1 plus its score."""


class EnergyTable(Table):
    budget: Positive | None = None
    """The most joules that one task may take from a battery."""
    favour: Annotated[float, Field(ge=1, le=1e6), Number] = 4.0
    """The odds of a device on mains, a charger or spare sunshine, against a full battery's 1."""
    step_down: bool = True
    """A hot or low device, or one short of energy or data, trains a narrower tier or fewer steps."""
    low: Share = 0.05
    """A battery is low within this much of the reserve."""
    hot: Celsius = 80.0
    too_hot: Celsius = 90.0
    """From here a device is passed over."""
    hold_for_night: bool = True
    """A solar device keeps, above the reserve, what it will draw until the sun carries it again."""
    only_charging: bool = False
    """Only devices on mains, a charger or spare sunshine train."""
    quiet_hours: Windows = ()
    """Times of day, at the gateway, when no task is given."""
    data_cap: Positive | None = None
    """Megabytes a day for each device, up and down together."""


class ServerTable(Table):
    rule: Literal["mean", "trimmed-mean", "median"] = "mean"
    """How the changes to one weight are combined."""
    trim: Annotated[float, Field(gt=0, lt=0.5), Number] = 0.25
    """The share of them that the trimmed mean drops at each end."""
    optimizer: Literal["sgd", "fedavgm", "fedadagrad", "fedadam", "fedyogi"] = "sgd"
    """What the gateway does with a round's average change."""
    lr: Annotated[Positive, Field(le=100)] | None = None
    """By default 1, or 0.01 for the three adaptive optimizers."""
    beta1: BelowOne | None = None
    """Momentum. By default 0.9, or 0 for FedAdagrad."""
    beta2: BelowOne = 0.99
    eps: Annotated[float, Field(ge=1e-12), Number] = 1e-3
    mode: Literal["sync", "buffered", "per-arrival"] = "sync"
    """Whether the gateway waits for a cohort, for a buffer of updates, or for nothing."""
    buffer: Count | None = None
    """The updates in a buffered merge. By default half of `round.devices`, rounded up."""
    staleness: Share = 0.5
    """An update that is `s` versions old is scaled by `(1 + s) ** -staleness`."""
    max_staleness: Count = 20
    """A task is called off once its weights are more versions old than this."""
    mixing: Portion = 0.6
    """The share of the way to a device's weights that a per-arrival merge goes."""


class LimitsTable(Table):
    devices: Annotated[Count, Field(le=1_000_000)] = 20_000
    """The most devices that a gateway knows."""
    rate: Annotated[float, Field(ge=1), Number] = 200.0
    """Messages a second from one device, over ten seconds. A chunk or a pull counts a tenth."""
    samples: Count = 1_000_000
    """The most samples that a device may claim."""
    steps: Count = 100_000
    """The most steps that a result may claim."""
    clip: NonNegative = 4.0
    """An update is shortened to this many times the fleet's usual length; 0 switches that off."""
    share: NonNegative = 3.0
    """A device's samples count up to this many times those of the next largest; 0 switches that off."""
    screen: bool = True
    """Samples with a glitch are left out, and a device whose data looks wrong is kept out of what is pooled."""
    strikes: Count = 3
    """Bad updates in a row that put a device in quarantine."""
    quarantine: Positive = 86400.0
    """Seconds that quarantine lasts."""
    history: Annotated[int, Field(ge=100), Number] = 1000
    """Rounds in the status's history, beyond which older ones are thinned out."""

    @model_validator(mode="after")
    def _usual_updates_pass(self) -> Self:
        if 0 < self.clip < 1:
            raise ValueError("clip is a multiple of the usual length; give 1 or more, or 0 for no clipping")
        if 0 < self.share < 1:
            raise ValueError("share is a multiple of the next largest device's; give 1 or more, or 0 for no cap")
        return self


class VersionsTable(Table):
    keep: Annotated[int, Field(ge=2, le=1000), Number] = 5
    """Versions kept to roll back to."""
    tolerance: NonNegative = 0.02
    """How far a model's `metric` may fall below the promoted one's, or by what share its RMSE may rise, over all
    versions together, for it to be promoted.
    """


class SitesTable(Table):
    weights: dict[DeviceId, Positive] = {}
    """The child gateways, each with a factor on its devices' weights."""
    density: Portion = 1.0
    """The share of its sums that a child sends."""
    bits: Bits = 32
    """Bits for each of those."""
