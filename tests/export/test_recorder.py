"""The recorder against torch's own `make_fx`."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from tierfed_export.graphs.recorder import Recorder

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
