"""Saying why a model cannot become a graph, in terms of what its author wrote."""

from traceback import extract_tb

from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from tierfed_export.model.places import Place, place_of, summary

GRADIENT = "the gradient of "
"""This comes before a layer's title, in the label of a node of the backward pass."""
_STAY_IN_TENSORS = "keep the values in tensors, and compute on them with torch"
_FIXED_SHAPES = "keep shapes fixed, and multiply by a mask or use torch.where"
_REMEDIES = {
    ("bool", "equal", "allclose"): "compute both cases and choose with torch.where, or remove the check",
    ("item", "float", "int", "index", "tolist", "numpy", "array"): _STAY_IN_TENSORS,
    ("getitem", "nonzero", "masked_select", "unique", "argwhere", "where", "repeat_interleave"): _FIXED_SHAPES,
    ("sort", "argsort", "topk", "kthvalue", "median", "quantile", "mode"): "use amax, amin, mean or a softmax",
    ("conv3d", "conv_transpose3d", "max_pool3d", "avg_pool3d"): "use the 1-D or 2-D form",
    ("cumprod", "prod"): "add up logarithms, and take exp of the result",
    ("cdist",): "subtract with broadcasting, then square and sum",
    ("embedding_bag",): "use Embedding, and take the mean or sum of its output",
    ("pack_padded_sequence",): "give the recurrent layer the padded batch",
    ("one_hot",): "give it num_classes",
}
_REWRITE = "rewrite it with the layers and operations in docs/models.md"


def unsupported(layer: str, place: Place) -> str:
    """Describe a call that has no ONNX rule, or whose gradient has none."""
    subject = place.prefix + layer.removeprefix(GRADIENT)
    is_gradient = layer.startswith(GRADIENT)
    if place.function is None:
        fault = "has a gradient that is not supported" if is_gradient else "is not supported"
    else:
        fault = f"uses {place.call}, {'whose gradient' if is_gradient else 'which'} is not supported"
    return f"{subject} {fault}; {_remedy(place) or _REWRITE}"


def untraceable(layer: str, error: Exception) -> str:
    """Describe an error that came up while a model ran on tensors that have shapes but no values."""
    place = place_of(error)
    remedy = _remedy(place)
    if _name(place) == "bool":
        cause = "it branches on a tensor's values"
    elif remedy == _STAY_IN_TENSORS:
        cause = f"it takes values out of a tensor, by {place.call}"
    elif any(frame.name == "register_parameter" for frame in extract_tb(error.__traceback__)):
        cause = "it makes new weights each time that it runs"
        remedy = "make every layer in __init__"
    elif _needs_values(error):
        cause = f"a shape or a branch depends on a tensor's values{f', in {place.call}' if place.call else ''}"
    else:
        cause = summary(error)
    fix = remedy or "use only torch operations, with no branch or shape that depends on a tensor's values"
    return f"{place.prefix}{layer} cannot be traced: {cause}; {fix}"


def _needs_values(error: Exception) -> bool:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode  # It loads SymPy.

    return isinstance(error, DataDependentOutputException | DynamicOutputShapeException | GuardOnDataDependentSymNode)


def _name(place: Place) -> str:
    return str(getattr(place.function, "__name__", "")).strip("_")


def _remedy(place: Place) -> str | None:
    return next((remedy for names, remedy in _REMEDIES.items() if _name(place) in names), None)
