"""The messages. All but `Chunk` are flat JSON; unknown fields are ignored, and absent ones are unknown."""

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

PROTOCOL = 2
MAX_CONTROL_BYTES = 2048
MAX_TEXT = 400
MIN_CHUNK = 64
MAX_CHUNK = 65536
MAX_BLOB = 2**31 - 1
MAX_WINDOW = 16
MAX_STEPS = 1_000_000
MAX_SAMPLES = 10_000_000
RESERVE_MARGIN = 0.002
"""Both sides stay this far above the reserve, which leaves charge for the upload."""

Digest = Annotated[str, Meta(pattern=rf"^[0-9a-f]{{{2 * DIGEST_BYTES}}}\Z")]
Token = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,32}\Z")]
Names = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.,-]{0,160}\Z")]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
TierName = Annotated[str, Meta(pattern=name_pattern(MAX_TIER_NAME))]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Size = Annotated[int, Meta(ge=0, le=MAX_BLOB)]
Samples = Annotated[int, Meta(ge=0, le=MAX_SAMPLES)]
Steps = Annotated[int, Meta(ge=0, le=MAX_STEPS)]
Seed = Annotated[int, Meta(ge=0, lt=2**32)]
Rate = Annotated[float, Meta(ge=1, le=1e18)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]
CutBits = Literal[2, 3, 4, 5, 6, 7, 8, 32]
ChunkSize = Annotated[int, Meta(ge=MIN_CHUNK, le=MAX_CHUNK)]


def brief(text: object) -> str:
    """Cut text to what a message can hold."""
    return str(text).encode(errors="replace")[:MAX_TEXT].decode(errors="ignore")


def precedes(task: str, other: str) -> bool:
    """Within a run, a gateway's task ids are dotted numbers that only rise."""
    parts = [name.split(".") for name in (task, other)]
    return all(part.isdecimal() for one in parts for part in one) and [*map(int, parts[0])] < [*map(int, parts[1])]


def rounded(value: float | None) -> float | None:
    """Four significant digits: a reading is no better than that, and every digit is a byte."""
    return None if value is None else float(f"{value:.4g}")


@cache
def _defaults(kind: type[msgspec.Struct]) -> dict[str, object]:
    return {field.name: field.default for field in msgspec.structs.fields(kind)}


class Control(msgspec.Struct, frozen=True, omit_defaults=True):
    KIND: ClassVar[str]

    def __post_init__(self) -> None:
        for name in ("problem", "reason", "stopped", "suspect", "withheld"):
            if text := getattr(self, name, None):
                msgspec.structs.force_setattr(self, name, printable(text))

    def encode(self) -> bytes:
        """`omit_defaults` alone would keep a value that equals its default, but is another object."""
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
    """A device's condition. It also tells the gateway what the device may have missed."""

    KIND = "report"
    run: Token | None = None
    """The run whose card the device has loaded."""
    task: Token | None = None
    """The task that it is working on, or whose verdict it awaits."""
    busy: bool = False
    can: Names = "train,poll,measure,evaluate,keep,predict,split,mask,noise"
    """The kinds of task that it takes, and what else it can do. docs/protocol.md lists the words."""
    protocol: Annotated[int, Meta(ge=1)] = 1
    """From 2, the client can mask its scores by class."""
    tier: TierName | None = None
    """Pins the device's widest tier."""
    models: Digest | None = None
    """The last offer that it has dealt with."""
    samples: Samples = 0
    battery: Share | None = None
    charging: bool | None = None
    mains: bool | None = None
    drain: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """The share of the battery that a second of work has taken."""
    memory: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    """Free bytes, or the size of the C client's arena."""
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
    wakes: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    """It is going to sleep, and will be back in so many seconds."""
    rated_speed: Rate | None = None
    """This and the rest are its profile, which it sends until it has had a task."""
    rated_link: Rate | None = None
    battery_wh: Annotated[float, Meta(ge=1e-9, le=1e15)] | None = None
    idle_watts: Amount | None = None
    work_watts: Amount | None = None
    """What training adds to idling."""
    radio_watts: Amount | None = None

    def knows(self, word: str) -> bool:
        return word in self.can.split(",")

    @property
    def runs_tables(self) -> bool:
        return self.knows("table")

    @property
    def relays(self) -> bool:
        """Whether it is a child gateway."""
        return self.knows("relay")


class Offline(Control, frozen=True, kw_only=True):
    """The last will, also sent on a clean exit."""

    KIND = "offline"


class Hello(Control, frozen=True, kw_only=True):
    KIND = "hello"
    run: Token
    card: Digest
    size: Size
    chunk: ChunkSize
    """The largest chunk that the MQTT server carries."""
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


class Task(Control, frozen=True, kw_only=True):
    KIND = "task"
    id: Token
    kind: Token
    """`train`; `poll`, for the loss alone; `measure`, for norm statistics; `evaluate`, for a score and ranges; or
    `keep`, to put a personal model together."""
    model: Token
    version: Annotated[int, Meta(ge=0)]
    tier: TierName
    slice: Token = "prefix"
    key: Seed = 0
    """Decides the units of a rolling or random slice, and with `version` the positions of a masked update."""
    alone: bool = False
    """The weights are the tier's own, and no longer a slice of the shared model."""
    weights: Digest
    size: Size
    check: Digest | None = None
    """If they are compressed, the digest of the weights as float32."""
    patch: Digest | None = None
    """A smaller way to them, from the last weights of this tier that the device was sent."""
    patch_size: Size = 0
    table: Digest | None = None
    """The tier's layer table, for a client that runs those in place of graphs."""
    table_size: Size = 0
    norm: Digest | None = None
    """The norm statistics to evaluate with."""
    seconds: Positive
    """Time left until the round closes."""
    seed: Seed
    batch: Annotated[int, Meta(ge=1)]
    reserve: Share
    holdout: Share = 0.0
    """The share of its samples that the device keeps for scores."""
    measure: Names = ""
    """Tiers whose norm statistics are wanted, at the weights as they were sent."""
    samples: Samples = 0
    """The most samples to take them, or activation ranges, from."""
    epochs: Steps = 0
    steps: Steps = 0
    """With `epochs`, a cap."""
    lr: NonNegative = 0.0
    momentum: Share = 0.0
    decay: NonNegative = 0.0
    clip: NonNegative = 0.0
    proximal: NonNegative = 0.0
    nested: Names = ""
    """Narrower tiers for ordered dropout."""
    distil: bool = False
    mask_loss: bool = False
    mask_rows: bool = False
    density: Annotated[float, Meta(gt=0, le=1)] = 1.0
    bits: Literal[1, 2, 3, 4, 5, 6, 7, 8, 32] = 32
    codec: Token = "top-k"
    feedback: Share = 0.0
    """The share of what is left unsent that the device keeps for its next update."""
    curved: Annotated[str, Meta(pattern=r"^([0-9]{1,5}(,[0-9]{1,5}){0,15})?\Z")] = ""
    """The places in the card of layers whose entries rank by curvature too."""
    share: Shared | None = None
    """In a personal job, the layers that leave the device."""
    means: bool = False
    """FedGH: each class's mean features go in place of an update."""
    cut_bits: CutBits = 32
    """For a front's activations."""
    masked: Share = 0.0
    """Under secure aggregation, its update's weight."""
    least: Size = 0
    """Under secure aggregation, the values that are sent of each tensor whatever the density."""
    quiet: bool = False
    """It does not say its loss."""
    bound: NonNegative = 0.0
    """It clips its update to this length, and says whether it had to."""
    noise: NonNegative = 0.0
    """It adds noise of this many times the bound."""
    count_noise: NonNegative = 0.0
    """And noise of this deviation to what it says of clipping."""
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
        return self.model == FRONT or self.masked > 0

    @property
    def asks_for_survey(self) -> bool:
        """A plain task that asks for guesses asks for the survey too, and need not say so."""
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
    def curved_layers(self) -> list[int]:
        return [int(place) for place in self.curved.split(",") if place]

    @property
    def coding(self) -> Coding:
        return Coding(self.density, self.bits, self.codec)

    @property
    def submodel(self) -> Submodel:
        return Submodel(self.tier, self.slice, self.key)


class Result(Control, frozen=True, kw_only=True):
    """A finished task, whose upload the gateway may now pull."""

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
    """That is a fault of its data as a whole, and not of a few samples."""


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
    KIND = "decline"
    task: Token
    """Or an offer's catalog."""
    reason: Text


class Verdict(Control, frozen=True, kw_only=True):
    """Whether a task's result became part of the saved model."""

    KIND = "verdict"
    task: Token
    used: bool
    reason: Text | None = None


class Offer(Control, frozen=True, kw_only=True):
    """Finished models for this device: a catalog to pull, which names the files, or the C client's one blob."""

    KIND = "offer"
    catalog: Digest
    size: Size


class Done(Control, frozen=True, kw_only=True):
    KIND = "done"
    rounds: int


class Pull(Control, frozen=True, kw_only=True):
    """Asks for `count` chunks of `size` bytes, from `offset` on."""

    KIND = "pull"
    blob: Digest
    offset: Size = 0
    size: ChunkSize
    count: Annotated[int, Meta(ge=1, le=MAX_WINDOW)] = 1


@dataclass(frozen=True)
class Chunk:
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
    """Any bytes. The gateway sends them back, and then a hello, without taking the sender for a device."""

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
    KIND = "pong"


Message = Control | Chunk | Ping
Kinds = dict[str, type[Message]]
_UP: tuple[type[Message], ...] = (Report, Offline, Result, Note, Decline, Pull, Chunk, Ping)
_DOWN: tuple[type[Message], ...] = (Hello, Task, Note, Verdict, Offer, Done, Pull, Chunk, Pong)
UP: Kinds = {kind.KIND: kind for kind in _UP}
DOWN: Kinds = {kind.KIND: kind for kind in _DOWN}


def parse(kinds: Kinds, kind: str, payload: bytes) -> Message:
    if kind not in kinds:
        raise ProtocolError(f"unknown kind of message {kind[:32]!r}")
    return kinds[kind].decode(payload)
