"""Fetching the finished models that a gateway offers, beside whatever task is running."""

from collections.abc import Callable, Collection
from math import inf

from msgspec.structs import replace

from tierfed.card import Blob
from tierfed.catalog import FORMAT, Catalog, ModelFile, Offered
from tierfed.compression.deflate import inflate
from tierfed.digests import digest
from tierfed.errors import ProtocolError
from tierfed.protocol.graph_check import check_graph
from tierfed.protocol.messages import Chunk, Decline, Message, Offer, brief
from tierfed.protocol.transfer import BlobReceiver
from tierfed.schema import Schema
from tierfed_agent.client.task_blobs import unpacked
from tierfed_agent.storage.cache import Cache, KeptDownload
from tierfed_agent.storage.state import Keep

MAX_CATALOG_BYTES = 4 << 20
MAX_MODEL_BYTES = 256 << 20
GIVE_UP_AFTER = 60.0
"""Seconds of silence. The gateway offers again after the next report."""


class ModelFetcher:
    def __init__(
        self,
        send: Callable[[Message], None],
        formats: Collection[str],
        held: Collection[str],
        cache: Cache,
        schema: Schema | None = None,
    ) -> None:
        """`held` has the digests of the files that the device already keeps, and `schema` the data that they take."""
        self.schema = schema
        self.dealt_with: str | None = None
        self._send = send
        self._formats = formats
        self._held = set(held)
        self._offer: Offer | None = None
        self._download: BlobReceiver | None = None
        self._cache = cache
        self._catalog: Offered | None = None
        self._fetched: dict[str, bytes] = {}
        self._chunk = 0
        self._heard = 0.0

    @property
    def busy(self) -> bool:
        return self._download is not None

    @property
    def wake_at(self) -> float:
        return self._download.retry_at if self._download else inf

    def offered(self, offer: Offer, chunk: int, now: float) -> None:
        if offer.catalog != self.dealt_with and not (self.busy and offer == self._offer):
            self._drop()
            self._offer = offer
            self._chunk = chunk
            if offer.size > MAX_CATALOG_BYTES:
                self._decline(f"its catalog is over the limit of {MAX_CATALOG_BYTES:,} bytes")
            else:
                self._fetch(Blob(digest=offer.catalog, size=offer.size), now)

    def wants(self, chunk: Chunk) -> bool:
        return self._download is not None and chunk.blob == self._download.blob.digest

    def receive(self, chunk: Chunk, now: float) -> Keep | None:
        assert self._download
        self._heard = now
        try:
            if pull := self._download.receive(chunk, now):
                self._send(pull)
            return self._take(self._download, now) if self._download.complete else None
        except ProtocolError as error:
            self._decline(str(error))
            return None

    def tick(self, now: float) -> None:
        if now >= self._heard + GIVE_UP_AFTER:
            self._drop()
        elif self._download and now >= self._download.retry_at:
            self._send(self._download.retry(now))

    def _fetch(self, blob: Blob, now: float) -> None:
        self._download = KeptDownload(blob, self._chunk, now, self._cache)
        self._heard = now
        self._send(self._download.pull(now))

    def _take(self, download: BlobReceiver, now: float) -> Keep | None:
        assert self._offer
        self._fetched[download.blob.digest] = download.contents()
        catalog = self._catalog = self._catalog or self._runnable(self._fetched[download.blob.digest])
        contents = {}
        for file in (file for file in catalog.files if file.digest not in self._held):
            if isinstance(found := self._put_together(file, catalog), Blob):
                self._fetch(found, now)
                return None
            if file.format == "onnx":
                check_graph(found)
            contents[file.digest] = found
        self._held = {file.digest for file in catalog.files}
        self.dealt_with = self._offer.catalog
        self.schema = catalog.data
        self._drop()
        return Keep(Catalog(run=catalog.run, data=catalog.data, files=catalog.files), contents)

    def _put_together(self, file: ModelFile, catalog: Offered) -> bytes | Blob:
        """The file, or the next blob that it takes."""
        if not (parts := catalog.parts.get(file.digest)):
            return self._fetched.get(file.digest) or Blob(digest=file.digest, size=file.size)
        if parts.rest.digest not in self._fetched:
            return parts.rest
        rest = inflate(self._fetched[parts.rest.digest], file.size)
        weights = self._cache.held(file.tier)
        if digest(weights) != parts.check:
            if parts.weights.digest not in self._fetched:
                return parts.weights
            weights = unpacked(self._fetched[parts.weights.digest], (file.size - len(rest)) // 4, parts.check)
        if digest(contents := rest[: parts.at] + weights + rest[parts.at :]) != file.digest:
            raise ProtocolError("a file's parts do not match its checksum")
        return contents

    def _drop(self) -> None:
        self._download = None
        self._catalog = None
        self._fetched = {}

    def _runnable(self, contents: bytes) -> Offered:
        try:
            catalog = Offered.decode(contents)
        except ValueError as error:
            raise ProtocolError(f"its catalog is unreadable ({error})") from error
        files = tuple(file for file in catalog.files if file.format in self._formats)
        if catalog.format > FORMAT or not files:
            raise ProtocolError("this device can run none of the files")
        sizes = (
            [file.size for file in files],
            [blob.size for one in catalog.parts.values() for blob in (one.rest, one.weights)],
        )
        if any(min(some, default=1) <= 0 or sum(some) > MAX_MODEL_BYTES for some in sizes):
            raise ProtocolError(f"a file is empty, or all are over the limit of {MAX_MODEL_BYTES:,} bytes")
        return replace(catalog, files=files)

    def _decline(self, reason: str) -> None:
        assert self._offer
        self.dealt_with = self._offer.catalog
        self._drop()
        self._send(Decline(task=self._offer.catalog, reason=brief(reason)))
