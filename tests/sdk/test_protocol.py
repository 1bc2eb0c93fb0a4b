import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierfed import ProtocolError, UsageError
from tierfed.digests import describe
from tierfed.link.client import Server
from tierfed.protocol import messages, upload
from tierfed.protocol.graph_check import check_graph
from tierfed.protocol.messages import Chunk, Report
from tierfed.protocol.topics import Topics
from tierfed.protocol.transfer import BlobReceiver, serve
from tierfed.training.batches import count_steps, epoch
from tierfed.training.norm_statistics import NormStatistics


@given(st.integers(1, 5000), st.integers(64, 300), st.integers(64, 300), st.integers(0, 99))
def test_a_blob_survives_lost_repeated_and_shuffled_chunks(size, asked, carried, seed):
    rng = np.random.default_rng(seed)
    contents = rng.bytes(size)
    download = BlobReceiver(describe(contents), asked, 0)
    while not download.complete:
        chunks = list(serve(contents, download.retry(0), carried))
        assert all(len(chunk.data) <= min(asked, carried) for chunk in chunks)
        for index in rng.integers(len(chunks), size=2 * len(chunks)):
            download.receive(Chunk.decode(chunks[index].encode()), 0)
    assert download.contents() == contents


def test_a_damaged_or_overlong_blob_is_refused():
    download = BlobReceiver(describe(b"abc"), 64, 0)
    with pytest.raises(ProtocolError, match="past the end"):
        download.receive(Chunk(download.blob.digest, 0, b"abcd"), 0)
    download.receive(Chunk(download.blob.digest, 0, b"abd"), 0)
    with pytest.raises(ProtocolError, match="checksum"):
        download.contents()


def test_sections():
    blob = upload.pack({"a": b"", "norm/x": b"123"})
    assert upload.unpack(blob) == {"a": b"", "norm/x": b"123"}
    for broken in (blob[:-1], blob + b"\1", blob + blob):
        with pytest.raises(ProtocolError):
            upload.unpack(broken)


def test_unknown_fields_are_ignored_and_absent_ones_unknown():
    assert Report.decode(b'{"samples":3,"colour":"red"}') == Report(samples=3)
    assert Report(samples=3).encode() == b'{"samples":3}'
    assert Report().battery is None


@pytest.mark.parametrize(
    "payload", [b"", b"\xff", b"[]", b'{"battery":7}', b'{"speed":NaN}', b'{"samples":-1}', b"[" * 2000, b" " * 3000]
)
def test_a_bad_report_is_refused(payload):
    with pytest.raises(ProtocolError):
        Report.decode(payload)


def test_a_devices_text_cannot_steer_a_terminal():
    assert Report.decode(rb'{"problem":"a\u001b[2J\nb"}').problem == "a [2J b"
    assert len(Report(problem=messages.brief("é" * 999)).encode()) < 1024


def test_topics_and_urls():
    assert Topics().name("up", "pi-0", "report") == "tierfed/v1/up/pi-0/report"
    assert Topics.parse(Topics("plant/7").name("down", "pi-0", "task")) == ("pi-0", "task")
    server = Server.from_url("mqtts://me:p%40ss@localhost")
    assert (str(server), server.password) == ("mqtts://localhost:8883", "p@ss")
    for bad in (lambda: Topics("a/#"), lambda: Server.from_url("http://x"), lambda: Server.from_url("mqtt://x:port")):
        with pytest.raises(UsageError):
            bad()


def test_pooled_statistics_are_those_of_all_the_samples():
    rng = np.random.default_rng(0)
    parts = [rng.normal(mean, 2, (rows, 3)) for mean, rows in ((0, 5), (1000, 50), (-3, 1))]
    pooled = None
    for part in parts:
        pooled = NormStatistics(len(part), np.stack([part.mean(0), part.var(0)])).pooled(pooled)
    np.testing.assert_allclose(pooled.moments, [np.vstack(parts).mean(0), np.vstack(parts).var(0)])


@pytest.mark.parametrize(("samples", "sizes"), [(1, [1]), (4, [4]), (5, [5]), (6, [4, 2]), (9, [4, 5])])
def test_a_last_batch_of_one_is_merged(samples, sizes):
    batches = list(epoch(samples, 4, np.random.default_rng(0)))
    assert [len(batch) for batch in batches] == sizes
    assert sorted(np.concatenate(batches)) == list(range(samples))
    assert count_steps(samples, 4, epochs=3, steps=0) == 3 * len(sizes)


def graph_of(node, *tensors):
    return onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [], tensors)).SerializeToString()


def test_a_device_runs_only_plain_arithmetic(project):
    for tier in project.model.tiers:
        for name in tier.graphs:
            check_graph(project.exported.graph(tier, name))
    external = onnx.TensorProto(name="w")
    external.external_data.add(key="location", value="weights.bin")
    node = onnx.helper.make_node
    body = onnx.helper.make_graph([], "body", [], [])
    for graph, cause in (
        (graph_of(node("Op", [], [], domain="custom")), "custom operator"),
        (graph_of(node("Loop", [], [], body=body)), "subgraph"),
        (graph_of(node("Relu", [], []), external), "external data"),
        (graph_of(node("Constant", [], [], value=external)), "external data"),
        (graph_of(node("Relu", [], []))[:-3], "not valid"),
    ):
        with pytest.raises(ProtocolError, match=cause):
            check_graph(graph)
