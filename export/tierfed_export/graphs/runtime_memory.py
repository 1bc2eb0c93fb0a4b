"""The memory that onnxruntime takes to run a graph, worked out by following its allocator through the graph.

The runtime takes each tensor from regions that double in size, by best fit. The gaps between the tensors add up to four
fifths to the most that is alive at once, so a sum of the live tensors would be far too low.
"""

from bisect import bisect_left, insort
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from tierfed.util.arrays import Array
from tierfed.util.onnx_session import FIRST_REGION, Session, write_as_run

_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_ALIGNMENT = 256
_MOST_WASTED = 128 << 20
"""A free chunk is handed out whole, unless it is twice the size that is wanted, or larger by this."""


class _Regions:
    """Follows onnxruntime's allocator, and notes how far into each region it has come."""

    def __init__(self) -> None:
        self._next_size = FIRST_REGION
        self._reached: list[int] = []
        self._free: list[tuple[int, int, int]] = []
        """The size, region and start of each free chunk, in order."""
        self._free_at: dict[tuple[int, int], tuple[int, int, int]] = {}
        """The free chunks, by their region and each of their two ends."""

    @property
    def touched(self) -> int:
        return sum(self._reached)

    def take(self, wanted: int) -> tuple[int, int, int]:
        """Return a chunk for so many bytes."""
        wanted = max(1, -(-wanted // _ALIGNMENT)) * _ALIGNMENT
        if not self._free or self._free[-1][0] < wanted:
            self._extend(wanted)
        chunk = self._free[bisect_left(self._free, (wanted,))]
        self._remove(chunk)
        size, region, start = chunk
        self._reached[region] = max(self._reached[region], start + wanted)
        if size - wanted < min(wanted, _MOST_WASTED):
            return chunk
        self._add((size - wanted, region, start + wanted))
        return wanted, region, start

    def give_back(self, chunk: tuple[int, int, int]) -> None:
        """Free a chunk, and join it to its free neighbours."""
        size, region, start = chunk
        for end in (start, start + size):
            if neighbour := self._free_at.get((region, end)):
                self._remove(neighbour)
                size += neighbour[0]
                start = min(start, neighbour[2])
        self._add((size, region, start))

    def _extend(self, wanted: int) -> None:
        size = self._next_size
        while size < wanted:
            size *= 2
        self._next_size = size if size > self._next_size else 2 * size
        self._add((size, len(self._reached), 0))
        self._reached.append(0)

    def _add(self, chunk: tuple[int, int, int]) -> None:
        size, region, start = chunk
        insort(self._free, chunk)
        self._free_at |= {(region, start): chunk, (region, start + size): chunk}

    def _remove(self, chunk: tuple[int, int, int]) -> None:
        size, region, start = chunk
        del self._free[bisect_left(self._free, chunk)]
        del self._free_at[region, start]
        del self._free_at[region, start + size]


@dataclass(frozen=True)
class Lifetimes:
    """When a graph's run makes each tensor and lets it go, and how large it is."""

    steps: Sequence[tuple[list[str], list[str]]]
    """For each node, the tensors that it makes, and those that are not needed after it."""
    sizes: Mapping[str, tuple[int, int]]
    """Each tensor's bytes with no samples, and for each sample."""

    @staticmethod
    def of(graph: bytes, one_and_two: Sequence[Mapping[str, Array]], given: Collection[str] = ()) -> "Lifetimes":
        """Run a graph on the inputs for one sample and for two. What leads only to the `given` tensors is left out."""
        model = _as_run(graph)
        outputs = {output.name for output in model.graph.output}
        wanted = set(outputs)
        nodes = []
        for node in reversed(_in_order_of_running(model.graph.node)):
            if wanted.intersection(node.output):
                nodes.append(node)
                wanted.update(name for name in node.input if name not in given)
        steps = _steps(nodes[::-1], outputs)
        names = [name for made, _ in steps for name in made]
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        session = Session(model.SerializeToString())
        first, second = ([value.nbytes for value in session.run(inputs)] for inputs in one_and_two)
        sizes = {name: (2 * low - high, high - low) for name, low, high in zip(names, first, second, strict=True)}
        return Lifetimes(steps, sizes)

    def memory(self, *batches: float) -> int:
        """Return the bytes that the runtime has touched after a run with each of these batches."""
        regions = _Regions()
        for batch in batches:
            sizes = {name: int(fixed + batch * each) for name, (fixed, each) in self.sizes.items()}
            chunks = {}
            for made, spent in self.steps:
                for name in made:
                    chunks[name] = regions.take(sizes[name])
                for name in spent:
                    regions.give_back(chunks.pop(name))
            for chunk in chunks.values():
                regions.give_back(chunk)
        return regions.touched


def _as_run(graph: bytes) -> onnx.ModelProto:
    """Return the graph as the runtime rewrites it. A node that it has left alone is named by its place and operator."""
    model = onnx.load_from_string(graph)
    for place, node in enumerate(model.graph.node):
        node.name = f"{place} {node.op_type}"
    with TemporaryDirectory() as folder:
        path = Path(folder) / "graph.onnx"
        write_as_run(model.SerializeToString(), path)
        return onnx.load_from_string(path.read_bytes())


def _in_order_of_running(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Of the nodes that are ready, the runtime takes the first in the file. Those that it made itself come last."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    sorter = TopologicalSorter(
        {number: [makers[name] for name in node.input if name in makers] for number, node in enumerate(nodes)}
    )
    sorter.prepare()
    ready: list[tuple[bool, int, int]] = []
    order = []
    while sorter.is_active():
        for number in sorter.get_ready():
            place, _, operator = nodes[number].name.partition(" ")
            is_new = not (place.isdigit() and operator == nodes[number].op_type)
            heappush(ready, (is_new, 0 if is_new else int(place), number))
        *_, number = heappop(ready)
        order.append(nodes[number])
        sorter.done(number)
    return order


def _steps(nodes: Sequence[onnx.NodeProto], outputs: Collection[str]) -> list[tuple[list[str], list[str]]]:
    """List what each node makes and what it uses for the last time. A view keeps alive the tensor that it shows."""
    steps: list[tuple[list[str], list[str]]] = []
    owners: dict[str, str] = {}
    last_uses: dict[str, int] = {}
    for place, node in enumerate(nodes):
        made = [name for name in node.output if name]
        if node.op_type in _VIEWS and made[0] not in outputs:
            owners[made.pop()] = owners.get(node.input[0], "")
        owners |= {name: name for name in made}
        last_uses |= {owners.get(name, ""): place for name in (*node.input, *made)}
        steps.append((made, []))
    for name, place in last_uses.items():
        if name and name not in outputs:
            steps[place][1].append(name)
    return steps
