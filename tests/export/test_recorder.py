"""The recorder against torch's own `make_fx`."""

import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from tierfed_export.graphs.builder import BATCH
from tierfed_export.graphs.layouts import Layout, result_layouts
from tierfed_export.graphs.recorder import Recorder

SMALL_CNN = """
import sys
import torch
import tierfed, tierfed_export

tierfed_export.export(tierfed.load_job(tierfed.init(sys.argv[1])))
assert not {"torch._dynamo", "sympy"} & sys.modules.keys()

graphs = []
double = torch.compile(lambda x: 2 * x, backend=lambda graph, inputs: graphs.append(graph) or graph)
assert double(torch.ones(2)).tolist() == [2, 2] and len(graphs) == 1
assert torch._dynamo.config.fake_tensor_cache_enabled
"""
TABLE = torch.arange(4.0)


def step(x, weight):
    weight = weight.detach().requires_grad_()
    normed = functional.batch_norm(functional.conv1d(x, weight), None, None, training=True)
    first, second = (normed.mT * TABLE).relu_().chunk(2, 2)
    loss = (first * second * torch.tensor(2.0).item()).sum().unsqueeze_(0)
    return [loss, *torch.autograd.grad(loss, weight)]


def described(graph):
    """Each call's operator, the places of the nodes that it reads, and its results' layouts."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])  # Torch adds these by its count of references, and they do nothing.
    graph.eliminate_dead_code()
    nodes = list(graph.nodes)
    return [
        (
            node.target,
            [nodes.index(source) for source in node.all_input_nodes],
            [(result.shape, result.stride()) for result in tree_leaves(node.meta.get("val")) if result is not None],
        )
        for node in nodes
        if node.op == "call_function"
    ]


def test_it_records_what_make_fx_does_both_at_first_and_from_the_shapes_that_it_kept():
    inputs = [torch.zeros(5, 3, 7), torch.zeros(4, 3, 2)]
    wanted = described(make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs).graph)
    for _ in range(2):
        recorder = Recorder(lambda operator: None)
        recorder.record(step, inputs)
        assert described(recorder.graph) == wanted


def images(*shape):
    return torch.empty(BATCH, *shape, device="meta")


@pytest.mark.parametrize(
    ("operator", "args"),
    [
        (
            "convolution.default",
            (images(2, 9), torch.empty(3, 2, 3, device="meta"), None, [2], [0], [1], False, [0], 1),
        ),
        ("max_pool2d_with_indices.default", (images(6, 6, 3).permute(0, 3, 1, 2), [2, 2])),
        ("gt.Tensor", (images(3, 4).transpose(0, 2), torch.empty(3, 1, device="meta"))),
        ("cat.default", ([images(2), images(2)], 0)),
        ("sum.dim_IntList", (images(2, 3), [0])),
        ("slice.Tensor", (images(5), 0, 1)),
        ("_unsafe_view.default", (images(2, 3), [2 * BATCH, 3])),
    ],
)
def test_layouts_from_small_batches_are_those_that_torch_works_out(operator, args):
    name, overload = operator.split(".")
    func = getattr(getattr(torch.ops.aten, name), overload)
    wanted = func(*args)
    found = result_layouts(func, args, {})
    assert found == (Layout.of(wanted) if isinstance(wanted, torch.Tensor) else list(map(Layout.of, wanted)))


def test_a_size_that_is_out_of_proportion_to_the_batch_is_left_to_torch():
    assert result_layouts(torch.ops.aten.constant_pad_nd.default, (images(), [1, 0]), {}) is None
    assert result_layouts(torch.ops.aten.mm.default, (images(2), images(2)), {}) is None


def test_a_small_cnn_is_exported_without_the_compiler_which_still_works_afterwards(tmp_path):
    subprocess.run([sys.executable, "-c", SMALL_CNN, tmp_path], check=True)
