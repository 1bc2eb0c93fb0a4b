"""What a device pulls once and keeps: the card and the graphs, deflated, or else a layer table."""

from collections.abc import Mapping

import onnx
from msgspec.structs import replace

from tierfed.card import FRONT, Blob, Card, Tier
from tierfed.compression.deflate import deflate
from tierfed.digests import describe


class StaticBlobs:
    def __init__(self, card: Card, graphs: Mapping[str, bytes], personal: bool) -> None:
        """The cards that devices get name each graph as it travels."""
        self.blobs: dict[str, bytes] = {}

        def deflated(tier: Tier) -> Tier:
            if tier.table:
                self.blobs[tier.table.blob.digest] = graphs[tier.table.blob.digest]
            own = {name: graphs[blob.digest] for name, blob in tier.graphs.items() if not name.startswith("back")}
            own |= {"bare": _bare(own["infer"])} if personal else {}
            return replace(tier, graphs={name: self._add(graph) for name, graph in own.items()}, table=None)

        models = {name: replace(model, tiers=tuple(map(deflated, model.tiers))) for name, model in card.models.items()}
        card = replace(card, models=models)
        self.cards = {group: self._add(card.for_group(group).encode()) for group in models if group != FRONT}

    def _add(self, contents: bytes) -> Blob:
        blob = describe(contents := deflate(contents))
        self.blobs[blob.digest] = contents
        return blob


def _bare(infer: bytes) -> bytes:
    """With `x` as its only input. A device completes it with its own weights and norm statistics."""
    model = onnx.load_from_string(infer)
    for entry in [entry for entry in model.graph.input if entry.name != "x"]:
        model.graph.input.remove(entry)
    return bytes(model.SerializeToString(deterministic=True))
