"""The `[model]` table: the network that is trained, and its task."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tierfed.job.fields import Count, Many, Number, Portion, Table
from tierfed.schema import TOKEN_TASKS, Problem


class ModelTable(Table):
    """The `[model]` table names the function that builds the network, and says what the network learns."""

    build: str
    """`file.py:name` or `package.module:name` of `build(width, **args)`."""
    input: Annotated[tuple[Count, ...], Many, Field(min_length=1)]
    """The shape of one sample."""
    classes: Annotated[int, Field(ge=2), Number] | None = None
    """The number of classes, or of labels in a multi-label task."""
    task: Problem = "classification"
    """What the model learns."""
    outputs: Count | tuple[Count, Count] = 1
    """The number of values that a regression predicts, or `[horizon, columns]` for a forecast."""
    vocabulary: Annotated[int, Field(ge=2, le=2**24), Number] | None = None
    """The number of tokens, of which the last is the mask in masked-token prediction."""
    mask_rate: Annotated[float, Field(gt=0, lt=1), Number] = 0.15
    """The share of tokens that masked-token prediction hides."""
    positions: Literal["masked", "all"] = "masked"
    """Where masked-token prediction is trained and scored."""
    quantile: Portion = 0.99
    """The share of normal samples that score at most an autoencoder's threshold."""
    loss: str | None = None
    """`file.py:name` or `package.module:name` of `loss(output, target)`, in place of the task's."""
    args: dict[str, Any] = {}
    """Further keyword arguments for `build`."""
    scaler: bool = True
    """HeteroFL's Scaler: divide each hidden layer's output by the tier's relative width."""
    checkpoint: Path | None = None
    """A state dict of the widest tier, from which training starts."""
    freeze: Annotated[tuple[str, ...], Many] = ()
    """Layers that training leaves as they are, by name or pattern."""

    @model_validator(mode="after")
    def _task_is_clear(self) -> Self:
        if self.task == "classification" and self.classes is None:
            raise ValueError('add classes = <number>, or another task, such as task = "regression"')
        if self.task == "multi-label" and self.classes is None and "outputs" not in self.model_fields_set:
            raise ValueError("add classes = <the number of labels that a sample can have>")
        if self.task == "multi-label" and isinstance(self.outputs, tuple):
            raise ValueError('outputs = [horizon, columns] is for a forecast, whose task is "regression"')
        if self.task == "multi-label" and self.outputs != 1 and self.classes not in (None, self.outputs):
            raise ValueError("classes and outputs both give the number of labels; remove one of them")
        if self.task == "regression" and self.classes is not None:
            raise ValueError("a regression has no classes; remove that key, and use outputs if it predicts several")
        if self.task in TOKEN_TASKS and self.classes is not None:
            raise ValueError(f"{self.task} prediction has no classes; call that key vocabulary")
        if self.task in TOKEN_TASKS and len(self.input) != 1:
            raise ValueError(f"{self.task} prediction takes input = [<the tokens in a window>]")
        return self
