"""One direction of one recurrent layer, as ONNX's own operator."""

from tierfed_export.graphs.builder import Builder, Value
from tierfed_export.graphs.operators.registry import rule

# The operator, the places in torch's order of its gates, and its attributes.
_KINDS: dict[str, tuple[str, list[int], dict[str, object]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {"activations": ["Tanh"]}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


@rule("recur")
def _recur(g: Builder, out: Value, kind: str, x: Value, state: Value, cell: Value, *tensors: Value) -> list[Value]:
    operator, order, attributes = _KINDS[kind]
    units = out.shape[-1]

    def reordered(tensor: Value) -> Value:
        gates = g.op("Gather", g.reshape(tensor, [len(order), units, *tensor.shape[1:]]), g.ints(order))
        return g.reshape(gates, [1, *tensor.shape])

    input_weight, state_weight, *biases = map(reordered, tensors)
    initial = (state, cell) if kind == "lstm" else (state,)
    starts = [g.reshape(start, [1, *state.shape]) for start in initial]
    inputs = (x, input_weight, state_weight, g.op("Concat", *biases, axis=1), Value(""), *starts)
    states, *ends = g.ops(operator, 3 if kind == "lstm" else 1, *inputs, hidden_size=units, **attributes)
    return [g.reshape(states, out.shape), g.reshape(ends[-1], cell.shape) if ends else cell]
