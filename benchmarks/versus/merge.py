"""Merging 100 updates of a million weights, on one side, in that side's venv. It prints its figures as JSON.

Each side starts from encoded updates, as it has cut them out of their messages. They are all in memory while it is
timed. For its peak memory they are made one at a time, as if arriving, and kept only if the side needs to keep them.
"""

import json
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterable
from statistics import median

import numpy as np

WEIGHTS = 1_000_000
UPDATES = 100
TURNS = 5
Side = tuple[Callable[[np.ndarray, int], object], Callable[[Iterable], np.ndarray]]
"""How an update and its count of samples are packed, and how such packages are merged."""


def flower(tensors: float) -> Side:
    from flwr.app import ArrayRecord, MetricRecord, RecordDict
    from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

    def pack(vector: np.ndarray, samples: int) -> RecordDict:
        arrays = ArrayRecord(np.split(vector, int(tensors)))
        return RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": samples})})

    return pack, lambda replies: aggregate_arrayrecords(list(replies), "num-examples")


def tierfed(density: float) -> Side:
    from tierfed.card import Model, Tensor, Tier
    from tierfed.compression import codec
    from tierfed.protocol import upload
    from tierfed.submodels.extraction import Submodel
    from tierfed_broker.aggregation import Update
    from tierfed_broker.aggregation.heterofl import PartitionedAverage

    costs = dict.fromkeys(("train_operations", "infer_operations", "activation_bytes", "activations"), 1)
    tier = Tier(name="all", width=1, groups={}, parameters=WEIGHTS, norm_channels=0, graphs={}, **costs)
    model = Model(groups={}, tensors=(Tensor(name="w", shape=(WEIGHTS,), axes=(None,)),), layers=(), tiers=(tier,))
    weights = np.ones(WEIGHTS, np.float32)
    bits = 32 if density == 1 else 2

    def merge(uploads: Iterable[tuple[bytes, int]]) -> np.ndarray:
        average = PartitionedAverage(model, weights)
        for blob, samples in uploads:
            average.add(Update("d", Submodel(tier.name), codec.decode(blob, WEIGHTS), samples, None))
        return average.merge()

    return lambda vector, samples: (upload.aligned(codec.encode(vector, density, bits)), samples), merge


def measure(side: Side) -> dict[str, float]:
    (pack, merge) = side
    rng = np.random.default_rng(0)
    vector = rng.standard_normal(WEIGHTS, np.float32)
    updates = [pack(np.roll(vector, rng.integers(WEIGHTS)), 100 + number) for number in range(UPDATES)]
    seconds = []
    for _ in range(TURNS):
        started = time.process_time()
        merge(updates)
        seconds.append(time.process_time() - started)
    del updates
    tracemalloc.start()
    merge(pack(vector, 100 + number) for number in range(UPDATES))
    return {"seconds": median(seconds), "memory": tracemalloc.get_traced_memory()[1]}


if __name__ == "__main__":
    print(json.dumps(measure({"flower": flower, "tierfed": tierfed}[sys.argv[1]](float(sys.argv[2])))))
