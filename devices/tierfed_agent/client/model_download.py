"""Fetching the finished models that a gateway offers, beside whatever task is running."""

from collections.abc import Callable, Collection
from contextlib import suppress
from math import inf

from msgspec.structs import replace

from tierfed.card import Blob
from tierfed.catalog import FORMAT, Catalog, ModelFile, Offered
from tierfed.compression.deflate import inflate
from tierfed.digests import digest
from tierfed.errors import ProtocolError
from tierfed.protocol.graph_check import as_initializers, check_graph
from tierfed.protocol.messages import Chunk, Decline, Message, Offer, brief
from tierfed.protocol.transfer import BlobReceiver
from tierfed.schema import Schema
from tierfed.submodels.constants import by_name
from tierfed.util.allocator import give_back_gaps
from tierfed_agent.client.held_constants import HeldConstants
from tierfed_agent.client.task_blobs import unpacked
from tierfed_agent.storage.cache import Cache, KeptDownload
from tierfed_agent.storage.state import Keep

MAX_CATALOG_BYTES = 4 << 20
MAX_MODEL_BYTES = 256 << 20
MOST_BESIDE_A_TASK = 1 << 20
"""The bytes of files that are put together even while a task is at work."""
GIVE_UP_AFTER = 60.0
"""The seconds of silence after which a download is dropped. The gateway offers again after the next report."""


class ModelFetcher:
    """Fetches an offer: first its catalog, and then each file that the device can run and does not have."""

    def __init__(
        self,
        send: Callable[[Message], None],
        formats: Collection[str],
        held: Collection[str],
        cache: Cache,
        constants: HeldConstants,
        schema: Schema | None = None,
    ) -> None:
        """Start from the device's present files: `held` has their digests, and `schema` the data that they take."""
        self.schema = schema
        self.dealt_with: str | None = None
        """The digest of the last catalog that was fetched or declined."""
        self._send = send
        self._formats = formats
        self.held = set(held)
        """The digests of the device's files."""
        self._offer: Offer | None = None
        self._download: BlobReceiver | None = None
        self._cache = cache
        self._constants = constants
        self._catalog: Offered | None = None
        self._fetched: dict[str, bytes] = {}
        self._chunk_size = 0
        self._heard_at = 0.0

    @property
    def busy(self) -> bool:
        return self._download is not None

    @property
    def is_waiting(self) -> bool:
        """Whether a blob is whole, and has yet to be taken up."""
        return self._download is not None and self._download.complete

    @property
    def wake_at(self) -> float:
        return self._download.retry_at if self._download and not self.is_waiting else inf

    def suits(self, job: Schema) -> bool:
        """Say whether the device's models take a job's inputs and give its outputs, as far as is known."""
        keys = ("task", "input", "columns", "outputs", "labels", "mean", "std")
        return self.schema is None or all(getattr(self.schema, key) == getattr(job, key) for key in keys)

    def offered(self, offer: Offer, chunk: int, now: float) -> None:
        """Start to fetch an offer, unless it has been dealt with or is being fetched."""
        if offer.catalog != self.dealt_with and not (self.busy and offer == self._offer):
            self._drop()
            self._offer = offer
            self._chunk_size = chunk
            if offer.size > MAX_CATALOG_BYTES:
                self._decline(f"its catalog is over the limit of {MAX_CATALOG_BYTES:,} bytes")
            else:
                self._fetch(Blob(digest=offer.catalog, size=offer.size), now)

    def set_aside(self) -> None:
        """Put the blobs that have come into the cache, since an offer may take more than one wake-up."""
        if self._download and self.is_waiting:
            with suppress(ProtocolError):
                self._fetched[self._download.blob.digest] = self._download.contents()
        for name, contents in self._fetched.items():
            self._cache.put(f"offered.{name}", contents)

    def wants(self, chunk: Chunk) -> bool:
        return self._download is not None and chunk.blob == self._download.blob.digest

    def give_way(self, blob: Blob) -> None:
        """Stop if a task needs the very blob that is being fetched. The gateway offers again after the next report."""
        if self._download and self._download.blob == blob:
            self._drop()

    def receive(self, chunk: Chunk, now: float) -> None:
        """Take a chunk. Once its blob is whole, nothing more happens until `go_on`."""
        assert self._download
        self._heard_at = now
        try:
            if pull := self._download.receive(chunk, now):
                self._send(pull)
        except ProtocolError as error:
            self._decline(str(error))

    def go_on(self, now: float, beside_a_task: bool) -> Keep | None:
        """Take up a blob that is whole, and return the models once all of them are there.

        Large files wait for a task to end, since its plan has no memory to put them together.
        """
        if not (self._download and self.is_waiting):
            return None
        if beside_a_task and self._catalog and sum(file.size for file in self._catalog.files) > MOST_BESIDE_A_TASK:
            return None
        try:
            return self._take(self._download, now)
        except ProtocolError as error:
            self._decline(str(error))
            return None

    def tick(self, now: float) -> None:
        """Pull again after a timeout, or drop the download after a long silence."""
        if self.is_waiting:
            return
        if now >= self._heard_at + GIVE_UP_AFTER:
            self._drop()
        elif self._download and now >= self._download.retry_at:
            self._send(self._download.retry(now))

    def _fetch(self, blob: Blob, now: float) -> None:
        self._download = KeptDownload(blob, self._chunk_size, now, self._cache)
        self._heard_at = now
        self._send(self._download.pull(now))

    def _take(self, download: BlobReceiver, now: float) -> Keep | None:
        """Take a finished blob, and then fetch the next one or return the models."""
        assert self._offer
        name = download.blob.digest
        self._fetched[name] = download.contents()
        if self._catalog is None:  # The first blob is the catalog itself.
            self._catalog = self._runnable(self._fetched[name])
            self._take_back()
        catalog = self._catalog
        contents = {}
        for file in catalog.files:
            if file.digest in self.held:
                continue
            found = self._put_together(file, catalog)
            if isinstance(found, Blob):
                self._fetch(found, now)
                return None
            if file.format == "onnx":
                check_graph(found)
            contents[file.digest] = found
        self.held = {file.digest for file in catalog.files}
        self.dealt_with = self._offer.catalog
        self.schema = catalog.data
        self._drop()
        return Keep(Catalog(run=catalog.run, data=catalog.data, files=catalog.files), contents)

    def _take_back(self) -> None:
        """Take the blobs that an earlier wake-up has set aside out of the cache."""
        for entry in self._cache.names("offered."):
            contents = self._cache.get(entry)
            self._fetched[digest(contents)] = contents
            self._cache.drop(entry)

    def _put_together(self, file: ModelFile, catalog: Offered) -> bytes | Blob:
        """Return a file's contents, or the next blob that it needs.

        A file may come in parts, so that weights which the device holds from a task need not be sent again.
        """
        parts = catalog.parts.get(file.digest)
        if not parts:
            return self._fetched.get(file.digest) or Blob(digest=file.digest, size=file.size)
        if parts.rest.digest not in self._fetched:
            return parts.rest
        rest = inflate(self._fetched[parts.rest.digest], file.size)
        initializers = []
        if constants := parts.constants:
            self._constants.make_room([constants])
            if contents := self._fetched.pop(constants.blob.digest, None):
                self._constants.take(constants, contents)
            if not (values := self._constants.values(constants)):
                return constants.blob
            initializers = as_initializers(by_name(constants, values))
        weights = self._cache.held(file.tier)
        if weights.digest != parts.check:
            if parts.weights.digest not in self._fetched:
                return parts.weights
            parameters = (file.size - len(rest) - sum(map(len, initializers))) // 4
            weights = unpacked(self._fetched[parts.weights.digest], parameters, parts.check)
        if file.size > MOST_BESIDE_A_TASK:
            give_back_gaps()
        contents = b"".join([rest[: parts.at], weights.values.data, rest[parts.at :], *initializers])
        if digest(contents) != file.digest:
            raise ProtocolError("a file's parts do not match its checksum")
        return contents

    def _drop(self) -> None:
        self._download = None
        self._catalog = None
        self._fetched = {}

    def _runnable(self, contents: bytes) -> Offered:
        """Read a catalog, keep only the files in formats that the device can run, and check their sizes."""
        try:
            catalog = Offered.decode(contents)
        except ValueError as error:
            raise ProtocolError(f"its catalog is unreadable ({error})") from error
        files = tuple(file for file in catalog.files if file.format in self._formats)
        if catalog.format > FORMAT or not files:
            raise ProtocolError("this device can run none of the files")
        file_sizes = [file.size for file in files]
        part_sizes = [blob.size for parts in catalog.parts.values() for blob in (parts.rest, parts.weights)]
        for sizes in (file_sizes, part_sizes):
            if any(size <= 0 for size in sizes) or sum(sizes) > MAX_MODEL_BYTES:
                raise ProtocolError(f"a file is empty, or all are over the limit of {MAX_MODEL_BYTES:,} bytes")
        return replace(catalog, files=files)

    def _decline(self, reason: str) -> None:
        assert self._offer
        self.dealt_with = self._offer.catalog
        self._drop()
        self._send(Decline(task=self._offer.catalog, reason=brief(reason)))
