"""Scoring a tier on the gateway's test data."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial, reduce
from operator import add
from pathlib import Path

import numpy as np

from tierfed.bundle import Bundle
from tierfed.card import MAIN, Tier
from tierfed.data import Dataset, read_data
from tierfed.data.keyed import KeyedRows, batch_of, key_of
from tierfed.data.lazy import Rows
from tierfed.errors import UsageError
from tierfed.heads.features import FeatureSums
from tierfed.heads.layout import HeadLayout
from tierfed.scoring import BATCH, Score, Tally, tally
from tierfed.training.features import FeatureCache, Features, InTwoParts, features_of
from tierfed.training.keeping import front_end_name
from tierfed.util.onnx_session import Graph, Session
from tierfed_broker.state.gateway_state import TierModel

PART = 4 * BATCH
"""The samples that one thread scores at a time. It is fixed, so that the score does not depend on the threads."""
log = logging.getLogger(__name__)


class Evaluator:
    """Scores a tier's model on the gateway's test data, and follows changes to that data's file."""

    def __init__(self, bundle: Bundle, test: Dataset, path: Path | None = None, threads: int = 1) -> None:
        if not len(test):
            raise UsageError("the test data has no rows; add some, or leave it out")
        if bundle.job.is_personal:
            raise UsageError("personal models stay on their devices, which score them; leave out the test data")
        self.path = str(path.resolve()) if path else None
        self._bundle = replace(bundle, weights={})  # It would keep the first weights in memory for nothing.
        self._parts = self._in_parts(test)
        self._revision_read = self._revision()
        self._threads = threads
        self._session = cache(Session)
        self._features = FeatureCache()

    def __call__(self, tier: Tier, model: TierModel) -> Score:
        self._reload_if_changed()
        session = self._graph(tier, "infer")
        schema = self._bundle.card.data

        def score(part: Dataset) -> Tally:
            return tally(schema, lambda x: session.run(model.inputs() | {"x": x})[0], part)

        with ThreadPoolExecutor(self._threads) as threads:
            return sum(threads.map(score, self._parts), Tally()).score(schema)

    def feature_sums(self, tier: Tier, model: TierModel) -> FeatureSums | None:
        """Sum the test samples' features at the input of the head. Return None if any is not finite."""
        self._reload_if_changed()
        session = self._graph(tier, "sums")
        layout = HeadLayout.of(self._bundle.card.models[MAIN], tier)

        def sums_of(part: Dataset) -> FeatureSums:
            batches = (batch_of(part.x, slice(start, start + BATCH)) for start in range(0, len(part), BATCH))
            features = [layout.fold(session.run(model.inputs() | {"x": x})[1]) for x in batches]
            return FeatureSums.of(np.concatenate(features), part.y, layout.classes)

        with np.errstate(all="ignore"):
            sums = reduce(add, map(sums_of, self._parts))
        return sums if np.isfinite(sums.scatter).all() else None

    def _graph(self, tier: Tier, name: str) -> Graph:
        """Load a tier's graph. Its fixed front end runs only on the samples whose features are not in memory."""
        constants = self._bundle.constants(tier)
        first, *others = (self._session(self._bundle.graphs[part.digest]) for part in tier.agent_graphs(name))
        if not others:
            return first.given(constants)
        return InTwoParts(
            partial(self._features_of, front_end_name(tier), first.given(constants)), others[0], constants
        )

    def _features_of(self, name: str, front_end: Graph, x: Rows) -> list[Features]:
        found = []
        for row, key in enumerate(x.keys() if isinstance(x, KeyedRows) else map(key_of, x)):
            found.append(self._features.get(name, key) or features_of(front_end, x[row]))
            self._features.offer(name, key, found[-1])
        return found

    def _in_parts(self, test: Dataset) -> list[Dataset]:
        if any(tier.front_end for model in self._bundle.card.models.values() for tier in model.tiers):
            test = replace(test, x=KeyedRows(test.x, [None] * len(test)))
        is_one_sequence = self._bundle.card.data.task == "masked-token"  # Its masks are drawn one after another.
        size = len(test) if is_one_sequence else PART
        return [test.take(slice(start, start + size)) for start in range(0, len(test), size)]

    def _revision(self) -> list[tuple[int, int]]:
        """Return the size and modification time of each file of the test data."""
        if not self.path:
            return []
        path = Path(self.path)
        stats = [file.stat() for file in [path, *sorted(path.glob("*"))] if file.is_file()]
        return [(stat.st_size, stat.st_mtime_ns) for stat in stats]

    def _reload_if_changed(self) -> None:
        """Read the test data again if it has changed, so that a job without end is scored on the present."""
        revision = self._revision()
        if not self.path or revision == self._revision_read:
            return
        self._revision_read = revision
        try:
            test = read_data(self.path, self._bundle.card.data)
            if not len(test):
                raise UsageError(f"{self.path} has no rows")
            self._parts = self._in_parts(test)
        except UsageError as error:
            log.warning("Scores stay on the test data as it was: %s", error)


def evaluator_for(bundle: Bundle, test: Dataset | Path | str | None) -> Evaluator | None:
    """Make an evaluator from a data set or its path, or return None if there is no test data."""
    if isinstance(test, Path | str):
        return Evaluator(bundle, read_data(Path(test), bundle.card.data), Path(test))
    return None if test is None else Evaluator(bundle, test)
