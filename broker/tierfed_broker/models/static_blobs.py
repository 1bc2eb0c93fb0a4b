"""What a device pulls once and keeps: the card and the graphs, deflated, and the constants; or else a layer table."""

from collections.abc import Callable, Mapping

from msgspec import UNSET
from msgspec.structs import replace

from tierfed.card import FRONT, Blob, Card, Tier
from tierfed.compression.deflate import deflate
from tierfed.digests import describe
from tierfed.submodels.constants import as_it_travels


class StaticBlobs:
    """The blobs that stay the same for a whole job. The cards that devices get name each graph as it travels."""

    def __init__(
        self, card: Card, graphs: Mapping[str, bytes], for_devices: Callable[[dict[str, bytes]], dict[str, bytes]]
    ) -> None:
        """`for_devices` turns a tier's graphs, by name, into those that devices may pull."""
        self.blobs: dict[str, bytes] = {}

        def deflated(tier: Tier) -> Tier:
            if tier.table:
                self.blobs[tier.table.blob.digest] = graphs[tier.table.blob.digest]
            own = {name: graphs[blob.digest] for name, blob in tier.graphs.items() if not name.startswith("back")}
            travelling = {name: self._add(graph) for name, graph in for_devices(own).items()}
            constants = None
            if tier.constants:
                constants, contents = as_it_travels(tier.constants, graphs[tier.constants.blob.digest])
                self.blobs[constants.blob.digest] = contents
            return replace(tier, graphs=travelling, table=None, constants=constants, step_bytes=UNSET)

        models = {
            name: replace(model, tiers=tuple(map(deflated, model.tiers)), order={})
            for name, model in card.models.items()
        }
        card = replace(card, models=models)
        self.cards = {group: self._add(card.for_group(group).encode()) for group in models if group != FRONT}
        """The card of each group of devices."""

    def _add(self, contents: bytes) -> Blob:
        deflated = deflate(contents)
        blob = describe(deflated)
        self.blobs[blob.digest] = deflated
        return blob
