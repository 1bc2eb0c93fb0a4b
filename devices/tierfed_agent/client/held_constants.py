"""The constants that a device holds. Each tier's are written once as they came, and unpacked once for a process."""

from collections.abc import Sequence

from tierfed.card import Constants, Tier
from tierfed.digests import digest
from tierfed.errors import ProtocolError
from tierfed.protocol.messages import MAX_NAMES
from tierfed.submodels.constants import decode, travelling_size
from tierfed_agent.storage.cache import Cache
from tierfed_agent.storage.memory import UNPACKED

MAX_CONSTANTS_BYTES = 1 << 30


class HeldConstants:
    """Keeps each tier's constants in the cache, and as float32 in memory once they have been used."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._tiers: list[Tier] = []
        self._values: dict[str, bytes] = {}
        """The unpacked constants, by the digest under which they came."""
        self._fetched: set[str] = set()
        """The digests of those that are in the cache or in memory."""

    @property
    def names(self) -> str | None:
        """What a report says in `holds`."""
        if not self._tiers:
            return None
        names = [tier.constants_name for tier in self._tiers if _digest(tier) in self._fetched]
        while len(",".join(names)) > MAX_NAMES:
            names.pop()
        return ",".join(names)

    @property
    def digests(self) -> set[str]:
        """The digests of the card's constants."""
        return set(map(_digest, self._tiers))

    def join(self, tiers: Sequence[Tier]) -> None:
        """Take up the tiers of a card, and let go of all other constants."""
        self._tiers = [tier for tier in tiers if tier.constants]
        self._forget_all_but(self.digests)
        self._fetched = {name.removeprefix("blob.") for name in self._cache.names("blob.")} | self._values.keys()

    def make_room(self, needed: Sequence[Constants]) -> None:
        """Let go of other tiers' constants, since no plan counts them. Emulated devices share theirs, and keep them."""
        if self._cache.is_on_disk:
            wanted = {constants.blob.digest for constants in needed}
            cached = {name.removeprefix("blob.") for name in self._cache.names("blob.")} if self._values else set()
            self._forget_all_but(wanted | (self._values.keys() - cached))

    def _forget_all_but(self, wanted: set[str]) -> None:
        for values in (self._values, UNPACKED):
            for name in values.keys() - wanted:
                values.pop(name, None)

    def values(self, constants: Constants) -> bytes:
        """Return constants as float32, or nothing if they have to be fetched. Impossible ones raise ProtocolError."""
        name = constants.blob.digest
        if name not in self._values:
            if not 0 < constants.blob.size == travelling_size(constants) <= MAX_CONSTANTS_BYTES:
                raise ProtocolError(f"the frozen weights have a wrong size, or over {MAX_CONSTANTS_BYTES:,} bytes")
            contents = self._cache.get(f"blob.{name}")
            if digest(contents) != name:
                self._fetched.discard(name)
                return b""
            self._unpack(constants, contents)
        return self._values[name]

    def take(self, constants: Constants, contents: bytes) -> None:
        """Keep constants that have been downloaded."""
        self._unpack(constants, contents)
        self._cache.put(f"blob.{constants.blob.digest}", contents)

    def _unpack(self, constants: Constants, contents: bytes) -> None:
        name = constants.blob.digest
        self._values[name] = UNPACKED.get(name) or decode(constants, contents)
        UNPACKED[name] = self._values[name]
        self._fetched.add(name)


def _digest(tier: Tier) -> str:
    assert tier.constants
    return tier.constants.blob.digest
