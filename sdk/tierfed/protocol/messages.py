"""The messages between a gateway and its devices.

All but `Chunk`, `Ping` and `Pong` are flat JSON; unknown fields are ignored, and absent ones are unknown.
"""

import struct
from dataclasses import dataclass
from functools import cache
from typing import Annotated, ClassVar, Literal, Self

import msgspec
from msgspec import Meta

from tierfed.card import FRONT, Shared
from tierfed.compression.codec import Coding
from tierfed.digests import DIGEST_BYTES
from tierfed.errors import ProtocolError
from tierfed.submodels.extraction import Submodel
from tierfed.util.names import MAX_TIER_NAME, name_pattern, printable

PROTOCOL = 3
PASS_KINDS = ("count", "sum", "gradient")
"""The kinds of task that come with protocol 3, which `can` does not list."""
WITHOUT_PASSES = 2
"""The newest protocol that lacks them."""
MAX_CONTROL_BYTES = 2048
MAX_TEXT = 400
MAX_NAMES = 160
MIN_CHUNK = 64
MAX_CHUNK = 65536
MAX_BLOB = 2**31 - 1
MAX_WINDOW = 16
MAX_STEPS = 1_000_000
MAX_SAMPLES = 10_000_000
MOST_READY_TIERS = 16
RESERVE_MARGIN = 0.002
"""Both sides stay this far above the reserve, which leaves charge for the upload."""

Digest = Annotated[str, Meta(pattern=rf"^[0-9a-f]{{{2 * DIGEST_BYTES}}}\Z")]
Token = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,32}\Z")]
Names = Annotated[str, Meta(pattern=rf"^[A-Za-z0-9_.,-]{{0,{MAX_NAMES}}}\Z")]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
TierName = Annotated[str, Meta(pattern=name_pattern(MAX_TIER_NAME))]
_TIER_COUNT = rf"[A-Za-z0-9_.-]{{1,{MAX_TIER_NAME}}}:[0-9]{{1,8}}"
TierCounts = Annotated[str, Meta(pattern=rf"^({_TIER_COUNT}(,{_TIER_COUNT}){{0,{MOST_READY_TIERS - 1}}})?\Z")]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Size = Annotated[int, Meta(ge=0, le=MAX_BLOB)]
Samples = Annotated[int, Meta(ge=0, le=MAX_SAMPLES)]
Steps = Annotated[int, Meta(ge=0, le=MAX_STEPS)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Rate = Annotated[float, Meta(ge=1, le=1e18)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
Duration = Annotated[float, Meta(gt=0, le=1e9)]
Figure = Annotated[float, Meta(ge=-1e15, le=1e15)]
InputChange = Literal["level", "spread", "missing"]
CutBits = Literal[2, 3, 4, 5, 6, 7, 8, 32]
ChunkSize = Annotated[int, Meta(ge=MIN_CHUNK, le=MAX_CHUNK)]


def brief(text: object) -> str:
    """Cut text to what a message can hold."""
    return str(text).encode(errors="replace")[:MAX_TEXT].decode(errors="ignore")


def precedes(task: str, other: str) -> bool:
    """Say whether one task was given before another.

    Within a run, a gateway's task ids are dotted numbers that only rise.
    """
    numbers = task.split(".")
    other_numbers = other.split(".")
    if not all(number.isdecimal() for number in numbers + other_numbers):
        return False
    return list(map(int, numbers)) < list(map(int, other_numbers))


def rounded(value: float | None) -> float | None:
    """Round a reading to four significant digits. It is no better than that, and every digit is a byte."""
    return None if value is None else float(f"{value:.4g}")


@cache
def _defaults(kind: type[msgspec.Struct]) -> dict[str, object]:
    return {field.name: field.default for field in msgspec.structs.fields(kind)}


class Control(msgspec.Struct, frozen=True, omit_defaults=True):
    """The base of the JSON messages. `KIND` is the last part of a message's topic."""

    KIND: ClassVar[str]

    def __post_init__(self) -> None:
        for name in ("problem", "reason", "stopped", "suspect", "withheld"):
            if text := getattr(self, name, None):
                msgspec.structs.force_setattr(self, name, printable(text))

    def encode(self) -> bytes:
        """Return the message as JSON, without the fields that have their defaults.

        `omit_defaults` alone would keep a value that equals its default, but is another object.
        """
        defaults = _defaults(type(self))
        keys = msgspec.to_builtins(self).items()
        return msgspec.json.encode({name: value for name, value in keys if value != defaults[name]})

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        if len(payload) > MAX_CONTROL_BYTES:
            raise ProtocolError(f"a {cls.KIND} of {len(payload):,} bytes is over the limit of {MAX_CONTROL_BYTES:,}")
        try:
            return msgspec.json.decode(payload, type=cls)
        except (ValueError, RecursionError) as error:
            raise ProtocolError(f"malformed {cls.KIND}: {error}") from error


class Report(Control, frozen=True, kw_only=True):
    """A device reports its condition. This also tells the gateway what the device may have missed."""

    KIND = "report"
    run: Token | None = None
    """The run whose card the device has loaded."""
    task: Token | None = None
    """The task that it is working on, or whose verdict it awaits."""
    busy: bool = False
    can: Names = "train,poll,measure,evaluate,keep,predict,split,mask,noise"
    """The kinds of task that it takes, and what else it can do. docs/protocol.md lists the words."""
    protocol: Annotated[int, Meta(ge=1)] = 1
    """The version of the protocol that the client speaks. From 2 it can mask its scores by class, and from 3 it
    takes the tasks in `PASS_KINDS`.
    """
    adam: bool = False
    """Whether it follows a task's `optimizer`. A client that does not would run SGD at Adam's rate."""
    tier: TierName | None = None
    """The widest tier that the device may be given."""
    models: Digest | None = None
    """The last offer that it has dealt with."""
    holds: Names | None = None
    """If the card has constants, the tiers whose constants it has fetched. An agent that cannot take any omits it."""
    samples: Samples = 0
    unlabelled: Samples = 0
    """The further samples that it keeps, and cannot train on until they have a label."""
    battery: Share | None = None
    charging: bool | None = None
    mains: bool | None = None
    drain: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """The share of the battery that a second of work has taken."""
    memory: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    """Free bytes, or the size of the C client's arena."""
    room: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    """The bytes in which it keeps the features of fixed front ends."""
    ready: TierCounts = ""
    """For each tier, the samples whose features it has, as in `large:120,small:300`."""
    load: NonNegative | None = None
    temperature: float | None = None
    speed: Rate | None = None
    """Training operations a second."""
    link: Rate | None = None
    """Bytes a second."""
    problem: Text | None = None
    """Why the device cannot train."""
    harvest: Amount | None = None
    """Watts that its solar panel offers."""
    wakes: Duration | None = None
    """It is going to sleep, and will be back in so many seconds."""
    awake: Duration | None = None
    """For a device with a duty cycle, the seconds that a wake-up may last once it is connected."""
    period: Duration | None = None
    """For such a device, the least seconds from one wake-up to the next."""
    rated_speed: Rate | None = None
    """The speed in the device's profile. This field and those below are sent until the device has had a task."""
    rated_link: Rate | None = None
    battery_wh: Annotated[float, Meta(ge=1e-9, le=1e15)] | None = None
    idle_watts: Amount | None = None
    work_watts: Amount | None = None
    """What training adds to idling."""
    radio_watts: Amount | None = None
    sleep_watts: Amount | None = None
    """With a duty cycle, its mean power while it is not connected: asleep, booting and joining its network."""
    start: Token | None = None
    """Random names for the agent's previous start and for this one, joined by a dot. They tell clones apart."""
    trust: Token | None = None
    """Short fingerprints of the site's authorities that it trusts, joined by dots, if it can take new ones."""

    def knows(self, word: str) -> bool:
        """Say whether `can` lists this word, or the client's protocol implies it."""
        return self.protocol > WITHOUT_PASSES if word in PASS_KINDS else word in self.can.split(",")

    @property
    def ready_samples(self) -> dict[str, int]:
        """`ready`, by tier."""
        pairs = (entry.split(":") for entry in self.ready.split(",") if entry)
        return {tier: int(samples) for tier, samples in pairs}

    @property
    def runs_tables(self) -> bool:
        """Whether the client runs layer tables in place of ONNX graphs, as the C client does."""
        return self.knows("table")

    @property
    def accumulates(self) -> bool:
        """Whether it is a C client that can add up a batch's gradient from parts, to save memory."""
        return self.knows("accumulate")

    @property
    def relays(self) -> bool:
        """Whether it is a child gateway."""
        return self.knows("relay")


class Drift(Control, frozen=True, kw_only=True):
    """A device says how its latest samples compare with the first that it saw with its present model."""

    KIND = "drift"
    models: Digest | None = None
    """As in its report."""
    samples: Samples = 0
    recorded: bool = False
    """The samples are those that it recorded, and not those that it predicted on."""
    judged: bool = False
    """It has enough of them to tell."""
    channel: Size | None = None
    """The input that has moved most, if any has. It is the first of `channels` that are watched together."""
    channels: Annotated[int, Meta(ge=1, le=MAX_BLOB)] = 1
    change: InputChange = "level"
    by: Figure = 0.0
    """For a level, in standard deviations; for a spread, a factor; for missing values, a difference of shares."""
    others: Samples = 0
    """How many further inputs have moved."""
    output: Size | None = None
    """The class, label or value whose share or mean has moved most, if any has: from `was` to `now`."""
    was: Figure = 0.0
    now: Figure = 0.0


class Offline(Control, frozen=True, kw_only=True):
    """A device says that it has gone. This is its MQTT last will, and is also sent on a clean exit."""

    KIND = "offline"


class Hello(Control, frozen=True, kw_only=True):
    """The gateway greets a device with the run, the card to pull, and how often to report."""

    KIND = "hello"
    run: Token
    card: Digest
    size: Size
    chunk: ChunkSize
    """The largest chunk that the MQTT broker carries."""
    every: Annotated[float, Meta(ge=0.1)]
    """Seconds between reports."""
    slowdown: Annotated[int, Meta(ge=1, le=1000)] = 1
    """While nothing changes, one report in so many is enough."""
    masked: bool | None = None
    """Whether the job has secure aggregation. A gateway that leaves this out says nothing of the job's protection."""
    cohort: Size = 0
    """Under secure aggregation, the most devices whose updates are summed together."""
    epsilon: Positive | None = None
    """If devices add their own noise, the budget that it is sized for."""
    delta: Positive | None = None
    noise: NonNegative = 0.0
    """The devices' own noise as a multiple of the bound, if the job fixes it."""
    drift: Amount = 0.0
    """The seconds over which devices compare their samples for drift. With 0, they tell of none."""


class Task(Control, frozen=True, kw_only=True):
    """The gateway asks a device for one piece of work, and gives every setting that it needs."""

    KIND = "task"
    id: Token
    kind: Token
    """What to do: `train`; `poll`, for the loss alone; `measure`, for batch-norm calibration; `evaluate`, for a score
    and ranges; `keep`, to put a personal model together; `count`, for the samples of each class; `sum`, for what
    `moments`, `features` and `fit` ask; or `gradient`, for one gradient of a solved head's squared error.
    """
    model: Token
    version: Annotated[int, Meta(ge=0)]
    tier: TierName
    slice: Token = "prefix"
    """The rule that picks the tier's units: `prefix`, `rolling` or `random`."""
    key: Seed = 0
    """Decides the units of a rolling or random slice, and with `version` the positions of a masked update."""
    alone: bool = False
    """The tier is being fine-tuned: its weights are its own, and no longer a slice of the shared model."""
    weights: Digest
    size: Size
    check: Digest | None = None
    """If the weights are compressed, their digest as float32."""
    patch: Digest | None = None
    """A smaller blob that gives the same weights, from the last ones of this tier that the device was sent."""
    patch_size: Size = 0
    table: Digest | None = None
    """The tier's layer table, for a client that runs those in place of graphs."""
    table_size: Size = 0
    norm: Digest | None = None
    """The batch-norm statistics to run with: those of the tier, and then those of each `nested` one."""
    head: Digest | None = None
    """Solved heads, in the same order, to run with in place of those in the weights."""
    moments: bool = False
    """A `sum` task sends the statistics at the input of each batch norm."""
    features: bool = False
    """A `sum` task sends the sums of the head's input, for its tier and each `nested` one."""
    fit: bool = False
    """A `sum` task sends how well the head fits its samples."""
    probe: bool = False
    """A child gateway's `sum` task is the first half of a gradient round, and so is for a cohort that can train."""
    seconds: Positive
    """Time left for the task."""
    seed: Seed
    batch: Annotated[int, Meta(ge=1)]
    reserve: Share
    holdout: Share = 0.0
    """The share of its samples that the device keeps for scores."""
    overlap: Size = 0
    """For a client that runs tables, how many later samples share a log's rows with one. The holdout parts them."""
    measure: Names = ""
    """The tiers whose batch-norm statistics are wanted, at the weights as they were sent."""
    samples: Samples = 0
    """The samples from which to take batch-norm statistics, activation ranges, sums or a gradient."""
    ahead: Samples = 0
    """With time to spare, the device goes on making features until its front ends have run on so many samples."""
    epochs: Steps = 0
    steps: Steps = 0
    """The steps to take. With `epochs`, it is a cap."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    lr: NonNegative = 0.0
    momentum: Share = 0.0
    """SGD's momentum, or Adam's beta1."""
    beta2: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """The decay of Adam's second moment. A moment whose decay is zero takes no memory."""
    decay: NonNegative = 0.0
    clip: NonNegative = 0.0
    proximal: NonNegative = 0.0
    nested: Names = ""
    """Narrower tiers for ordered dropout, or for which a `sum` or `gradient` task does the same as for its own."""
    distil: bool = False
    mask_loss: bool = False
    """Set the logits of labels that the device lacks to zero."""
    mask_rows: bool = False
    """Each output row is averaged only over the devices that have its label."""
    density: Annotated[float, Meta(gt=0, le=1)] = 1.0
    bits: Literal[1, 2, 3, 4, 5, 6, 7, 8, 32] = 32
    codec: Token = "top-k"
    feedback: Share = 0.0
    """For error feedback, the share of what is left unsent that the device keeps for its next update."""
    curved: Annotated[str, Meta(pattern=r"^([0-9]{1,5}(,[0-9]{1,5}){0,15})?\Z")] = ""
    """The places in the card of layers whose entries rank by curvature too."""
    share: Shared | None = None
    """In a personal job, the layers that leave the device."""
    means: bool = False
    """FedGH: each class's mean features go in place of an update."""
    cut_bits: CutBits = 32
    """In split learning, the bits for each activation and gradient at the cut layer."""
    masked: Share = 0.0
    """Under secure aggregation, the weight of the device's update. Otherwise 0."""
    least: Size = 0
    """Under secure aggregation, the values that are sent of each tensor whatever the density."""
    quiet: bool = False
    """The device does not report its loss."""
    bound: NonNegative = 0.0
    """The device clips its update to this L2 norm, and says whether it had to."""
    noise: NonNegative = 0.0
    """The device adds Gaussian noise of this many times `bound`."""
    count_noise: NonNegative = 0.0
    """The device adds noise of this standard deviation to what it says of clipping."""
    screen: Literal["", "samples", "device"] = ""
    """With `samples` the device leaves out samples that have a glitch.

    With `device` it also checks all of its data against the card, since the gateway cannot see it.
    """
    limit: NonNegative = 0.0
    """A sample that has a scaled value of a greater magnitude is left out. Zero sets no limit."""
    survey: bool = False
    """The device sends a summary of its inputs, for the gateway to compare with the fleet's."""
    guess: TierName | None = None
    """The device sends what this tier, which is its own or a narrower one, takes some of its samples for."""
    classes: bool = False
    """The device sends its score for each class."""
    in_use: bool = False
    """The model to evaluate is the promoted one, and not the newest."""
    withheld: Text | None = None
    """Why a parent gateway will not promote the model that is being evaluated."""
    used: Token | None = None
    """The device's last task that was used, which stands in for a verdict that it missed."""

    @property
    def has_exchanges(self) -> bool:
        """Whether notes pass during the task, as they do in split learning and secure aggregation."""
        return self.model == FRONT or self.masked > 0

    @property
    def asks_for_survey(self) -> bool:
        """Whether the device is to send a survey.

        A plain task that asks for guesses asks for one too, without saying so.
        """
        return self.survey or bool(self.guess and not self.masked)

    @property
    def leaves_out_glitches(self) -> bool:
        return bool(self.screen) or self.asks_for_survey

    @property
    def measured_tiers(self) -> list[str]:
        return self.measure.split(",") if self.measure else []

    @property
    def nested_tiers(self) -> list[str]:
        return self.nested.split(",") if self.nested else []

    @property
    def tiers(self) -> list[str]:
        """Its own tier, and then the nested ones."""
        return [self.tier, *self.nested_tiers]

    @property
    def curved_layers(self) -> list[int]:
        return [int(place) for place in self.curved.split(",") if place]

    @property
    def coding(self) -> Coding:
        return Coding(self.density, self.bits, self.codec)

    @property
    def submodel(self) -> Submodel:
        return Submodel(self.tier, self.slice, self.key)


class Result(Control, frozen=True, kw_only=True):
    """A device announces a finished task, whose upload the gateway may now pull."""

    KIND = "result"
    task: Token
    upload: Digest
    size: Size
    samples: Samples
    steps: Steps = 0
    loss: float | None = None
    stopped: Text | None = None
    """Why training ended early."""
    suspect: Text | None = None
    """What the device found wrong with its own data, if the task told it to check."""
    odd: bool = False
    """Whether `suspect` is a fault of the data as a whole, and not of a few samples."""


class Note(Control, frozen=True, kw_only=True):
    """One side of an exchange within a task: a device's blob, or the gateway's answer with the same `step`."""

    KIND = "note"
    task: Token
    step: Annotated[int, Meta(ge=1, le=MAX_BLOB)]
    blob: Digest
    size: Annotated[int, Meta(ge=1, le=MAX_BLOB)]
    pushed: Size = 0
    """So many of its bytes follow without a pull."""


class Decline(Control, frozen=True, kw_only=True):
    """A device turns down a task or an offer, and says why."""

    KIND = "decline"
    task: Token
    """The task's id, or the digest of the offer's catalog."""
    reason: Text


class Verdict(Control, frozen=True, kw_only=True):
    """The gateway says whether a task's result became part of the saved model."""

    KIND = "verdict"
    task: Token
    used: bool
    reason: Text | None = None


class Offer(Control, frozen=True, kw_only=True):
    """The gateway offers finished models: a catalog to pull, which names the files, or the C client's one blob."""

    KIND = "offer"
    catalog: Digest
    size: Size


class Done(Control, frozen=True, kw_only=True):
    """The gateway says that the job has ended, and after how many rounds."""

    KIND = "done"
    rounds: int


class Rest(Control, frozen=True, kw_only=True):
    """The gateway tells a device with a duty cycle that it needs nothing more in this wake-up."""

    KIND = "rest"
    seconds: Duration
    """The time until a wake-up is next worth its energy. The device keeps that within its own limits."""


class Pull(Control, frozen=True, kw_only=True):
    """A receiver asks for `count` chunks of `size` bytes, from `offset` on."""

    KIND = "pull"
    blob: Digest
    offset: Size = 0
    size: ChunkSize
    count: Annotated[int, Meta(ge=1, le=MAX_WINDOW)] = 1


@dataclass(frozen=True)
class Chunk:
    """A piece of a blob, which travels as the blob's digest, the offset, and the raw bytes."""

    KIND: ClassVar[str] = "chunk"
    HEADER: ClassVar[struct.Struct] = struct.Struct(f"<{DIGEST_BYTES}sI")
    blob: str
    offset: int
    data: bytes

    def encode(self) -> bytes:
        return self.HEADER.pack(bytes.fromhex(self.blob), self.offset) + self.data

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        if not 0 < len(payload) - cls.HEADER.size <= MAX_CHUNK:
            raise ProtocolError(f"a chunk cannot be {len(payload):,} bytes long")
        blob, offset = cls.HEADER.unpack_from(payload)
        return cls(blob.hex(), offset, payload[cls.HEADER.size :])


@dataclass(frozen=True)
class Ping:
    """A test of the link, with any bytes.

    The gateway sends them back, and then a hello, without taking the sender for a device.
    """

    KIND: ClassVar[str] = "ping"
    data: bytes = b""

    def encode(self) -> bytes:
        return self.data

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        if len(payload) > MAX_CHUNK:
            raise ProtocolError(f"a {cls.KIND} of {len(payload):,} bytes is over the limit of {MAX_CHUNK:,}")
        return cls(payload)


class Pong(Ping):
    """The gateway's answer to a ping, with the same bytes."""

    KIND = "pong"


Message = Control | Chunk | Ping
Kinds = dict[str, type[Message]]
_UP: tuple[type[Message], ...] = (Report, Offline, Result, Note, Decline, Drift, Pull, Chunk, Ping)
_DOWN: tuple[type[Message], ...] = (Hello, Task, Note, Verdict, Offer, Done, Rest, Pull, Chunk, Pong)
UP: Kinds = {kind.KIND: kind for kind in _UP}
DOWN: Kinds = {kind.KIND: kind for kind in _DOWN}


def parse(kinds: Kinds, kind: str, payload: bytes) -> Message:
    """Decode a message of one of these kinds, `UP` or `DOWN`, or raise ProtocolError."""
    if kind not in kinds:
        raise ProtocolError(f"unknown kind of message {kind[:32]!r}")
    return kinds[kind].decode(payload)
