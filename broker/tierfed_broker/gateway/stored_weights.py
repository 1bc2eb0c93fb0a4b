"""A bundle's first weights, left on disk. A gateway needs them only to start a run, so it does not hold them."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tierfed.bundle import Bundle
from tierfed.util.arrays import Floats


class StoredWeights(Mapping[str, Floats]):
    """The first weights of the bundle in a folder, which are read and checked whenever they are asked for."""

    def __init__(self, folder: Path, models: Iterable[str]) -> None:
        self._folder = folder
        self._models = list(models)

    def __getitem__(self, model: str) -> Floats:
        return Bundle.load(self._folder).weights[model]

    def __iter__(self) -> Iterator[str]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)
