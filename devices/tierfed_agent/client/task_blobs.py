"""What a task works on: which blobs it needs, which of them the device already has, and what they unpack to."""

import logging
from functools import lru_cache

from tierfed.card import Blob, Card, Constants, Model, Tier
from tierfed.compression import codec, weight_delta
from tierfed.compression.deflate import inflate
from tierfed.digests import digest
from tierfed.errors import ProtocolError
from tierfed.protocol.graph_check import check_graph
from tierfed.protocol.messages import Task
from tierfed.submodels.extraction import RULES
from tierfed.util.arrays import Floats
from tierfed_agent.client.held_constants import HeldConstants
from tierfed_agent.storage.cache import Cache, Held
from tierfed_agent.storage.memory import note_held
from tierfed_agent.task_table import TASK_KINDS, assemble
from tierfed_agent.tasks.passes import head_lengths, norm_lengths

MAX_CARD_BYTES = 4 << 20
MAX_GRAPH_BYTES = 64 << 20
log = logging.getLogger(__name__)


class TaskBlobs:
    """Gathers the graphs, constants, weights and norm statistics of a task, from the cache or from downloads."""

    def __init__(self, cache: Cache, runs_graphs: bool = True) -> None:
        """A child gateway runs no graphs, and so needs no constants."""
        self._cache = cache
        self._runs_graphs = runs_graphs
        self.constants = HeldConstants(cache)
        self._graphs: dict[str, bytes] = {}
        """The graphs that have been unpacked and checked, by digest."""
        self._weights: dict[str, Floats] = {}
        """The present task's weights, by the digest that names them."""
        self._vectors: dict[str, bytes] = {}
        """Its norm statistics and its solved heads."""
        self._failed_patch: str | None = None
        """The digest of a patch that did not apply, and is not to be fetched again."""

    def cached(self, blob: Blob) -> bytes | None:
        """Return a blob from the cache, if it is there and whole."""
        contents = self._cache.get(f"blob.{blob.digest}")
        return contents if contents and digest(contents) == blob.digest else None

    def join(self, contents: bytes) -> Card:
        """Read a card, and drop from the cache whatever its job has no use for."""
        card = read_card(contents)
        name = f"blob.{digest(contents)}"
        tiers = [tier for model in card.models.values() for tier in model.tiers]
        wanted = {f"blob.{graph.digest}" for tier in tiers for graph in tier.graphs.values()}
        wanted |= {f"blob.{tier.constants.blob.digest}" for tier in tiers if tier.constants}
        wanted |= {name, *(f"held.{tier.name}" for tier in tiers)}
        for other in {*self._cache.names("blob."), *self._cache.names("held.")} - wanted:
            self._cache.drop(other)
        self._cache.put(name, contents)
        self._graphs = {}
        self.constants.join(tiers)
        return card

    def lacking(self, task: Task, card: Card) -> Blob | None:
        """Return the next blob to fetch, or None if the task has all that it needs.

        A task that this agent cannot do is refused here, before anything is fetched.
        """
        self._weights = {name: weights for name, weights in self._weights.items() if name == task.weights}
        self._vectors = {name: vector for name, vector in self._vectors.items() if name in (task.norm, task.head)}
        for graph in _graphs_for(task, card):
            if graph.digest not in self._graphs:
                contents = self.cached(graph)
                if not contents:
                    return graph
                self._graphs[graph.digest] = _graph(contents)
        needed = self._constants_for(task, card)
        if needed:
            self.constants.make_room(needed)
        for constants in needed:
            if not self.constants.values(constants):
                return constants.blob
        model = card.models[task.model]
        if task.norm and task.norm not in self._vectors:
            return Blob(digest=task.norm, size=codec.dense_size(sum(norm_lengths(task, model))))
        if task.head and task.head not in self._vectors:
            return Blob(digest=task.head, size=codec.dense_size(sum(head_lengths(task, model))))
        if task.weights in self._weights:
            return None
        if task.check and len((held := self._cache.held(task.tier)).values):
            if held.digest == task.check:
                self._weights[task.weights] = held.values
                return None
            if task.patch and task.patch != self._failed_patch:
                return Blob(digest=task.patch, size=task.patch_size)
        return Blob(digest=task.weights, size=task.size)

    def take(self, task: Task, card: Card, name: str, contents: bytes) -> None:
        """Unpack and keep the downloaded blob whose digest is `name`."""
        length = card.models[task.model].tier(task.tier).parameters
        if name == task.patch:
            try:
                self._hold(task, unpacked(contents, length, task.check, self._cache.held(task.tier).values))
            except ProtocolError as error:
                log.info("Fetching the whole slice, since its patch does not apply: %s", error)
                self._failed_patch = name
        elif name == task.weights and task.check:
            self._hold(task, unpacked(contents, length, task.check))
        elif name == task.weights:
            self._weights[name] = codec.decode(contents, length).dense()
            self._weights[name].flags.writeable = False
        elif name in (task.norm, task.head):
            self._vectors[name] = contents
        elif constants := [each for each in self._constants_for(task, card) if each.blob.digest == name]:
            self.constants.take(constants[0], contents)
        else:
            self._graphs[name] = _graph(contents)
            self._cache.put(f"blob.{name}", contents)

    def hand_over(self, task: Task, card: Card) -> tuple[Floats, dict[str, bytes]]:
        """Return the task's weights and its other blobs by digest, and let go of those unlikely to be needed again."""
        weights = self._weights[task.weights]
        note_held(weights)
        blobs = {graph.digest: self._graphs[graph.digest] for graph in _graphs_for(task, card)} | self._vectors
        blobs |= {each.blob.digest: self.constants.values(each) for each in self._constants_for(task, card)}
        if task.check or not TASK_KINDS[task.kind].retains_weights:
            self._weights = {}
            self._vectors = {name: vector for name, vector in self._vectors.items() if name == task.norm}
        return weights, blobs

    def _constants_for(self, task: Task, card: Card) -> list[Constants]:
        """Return the constants of each tier of which the task runs a graph."""
        tiers = [tier for tier, _ in _graph_names(task, card.models[task.model])]
        return [tier.constants for tier in tiers if tier.constants and self._runs_graphs]

    def _hold(self, task: Task, weights: Held) -> None:
        """Keep weights for the task, and in the cache as the base of the next patch."""
        self._weights[task.weights] = weights.values
        self._cache.hold(task.tier, weights)


def unpacked(blob: bytes, length: int, check: str | None, held: Floats | None = None) -> Held:
    """Decode compressed weights, and check that they are those that the gateway has.

    `held` is the weights that a patch applies to.
    """
    base = held if held is not None and len(held) == length else None
    weights = Held.of(weight_delta.decode(blob, length, base).astype("<f4", copy=False))
    if weights.digest != check:
        raise ProtocolError("the weights do not match their checksum")
    return weights


def _graphs_for(task: Task, card: Card) -> list[Blob]:
    """Return the graphs that a task needs. A task that this agent does not know how to do raises ProtocolError."""
    if task.kind not in TASK_KINDS or task.slice not in RULES or task.model not in card.models:
        raise ProtocolError(f"this agent does not know a {task.kind} task on a {task.slice} slice of {task.model}")
    if task.codec not in codec.ENCODINGS:
        raise ProtocolError(f"this agent does not know the codec {task.codec}")
    model = card.models[task.model]
    wanted = _graph_names(task, model)
    for owner, name in wanted:
        if name not in owner.graphs or any(part.size > MAX_GRAPH_BYTES for part in owner.agent_graphs(name)):
            raise ProtocolError(f"the {name} graph of {owner.name} is missing, or over {MAX_GRAPH_BYTES:,} bytes")
    if task.head and not model.head:
        raise ProtocolError("the task has a solved head, and the model has no layer for one")
    _check_weight_sizes(task, model)
    return [part for owner, name in wanted for part in owner.agent_graphs(name)]


def _graph_names(task: Task, model: Model) -> list[tuple[Tier, str]]:
    """Return the tier and the name of each graph that a task runs."""
    nested_graph = "distil" if task.distil else TASK_KINDS[task.kind].nested_graph
    wanted = [(model.tier(name), "norm") for name in task.measured_tiers]
    wanted += [(model.tier(name), nested_graph) for name in task.nested_tiers]
    tier = model.tier(task.tier)
    own = assemble(task).graphs
    if "evaluate" in own:
        own = (*own, tier.scoring_graph)
    return wanted + [(tier, name) for name in dict.fromkeys(own)]


def _check_weight_sizes(task: Task, model: Model) -> None:
    """Refuse a task whose weights or patch are empty, or larger than any encoding of its tier."""
    tier = model.tier(task.tier)
    largest = max(codec.dense_size(tier.parameters), weight_delta.largest_size(tier.parameters, len(model.tensors)))
    size = max(task.size, task.patch_size)
    is_empty = not task.size or (task.patch and not task.patch_size)
    if size > largest or is_empty:
        raise ProtocolError(f"the weights of {tier.name} cannot take {size:,} bytes")


# Agents in one process share what they have in common, so that an emulated fleet holds one copy of it.
@lru_cache(maxsize=1)
def read_card(contents: bytes) -> Card:
    """Unpack a job's card, as the gateway sends it."""
    try:
        return Card.decode(inflate(contents, MAX_CARD_BYTES))
    except ValueError as error:
        raise ProtocolError("the job's card is unreadable; is the gateway's tierfed newer?") from error


@lru_cache(maxsize=32)
def _graph(contents: bytes) -> bytes:
    """Unpack a graph, and check that it is safe to run."""
    graph = inflate(contents, MAX_GRAPH_BYTES)
    check_graph(graph)
    return graph
