"""FedGH (Yi et al., ACM MM 2023): the gateway trains the common head, on each device's mean features for each class."""

import numpy as np

from tierfed.card import Model
from tierfed.submodels import slices
from tierfed.util.arrays import Floats
from tierfed_broker.aggregation import Optimizer, Update
from tierfed_broker.aggregation.heterofl import PartitionedAverage


class FedGH(PartitionedAverage):
    """An aggregator that trains the head on the devices' class means, and averages nothing."""

    def __init__(self, model: Model, weights: Floats, sent: Floats, lr: float) -> None:
        super().__init__(model, weights, sent=sent)
        self._lr = lr
        self._updates: dict[str, Update] = {}

    def add(self, update: Update) -> None:
        self._updates[update.device] = update

    def merge(self, optimizer: Optimizer | None = None) -> Floats:
        """Return the model after one step of SGD on the head's cross-entropy for each device in turn."""
        weights = self._weights.copy()
        classes = slices.shared_tensors(self._model, "head")[0].shape[0]
        for _, update in sorted(self._updates.items()):
            assert update.means
            labels, means = update.means
            in_head = slices.shared(self._model, self._model.tier(update.submodel.tier), "head")
            head = update.submodel.coordinates(self._model)[in_head]
            matrix, bias = np.split(head, [classes * means.shape[1]])  # Both are coordinates. A head may have no bias.
            logits = means @ weights[matrix].reshape(classes, -1).T
            if len(bias):
                logits = logits + weights[bias]
            # The gradient at the logits is the softmax, less 1 at the true class.
            errors = np.exp(logits - logits.max(axis=1, keepdims=True))
            errors /= errors.sum(axis=1, keepdims=True)
            errors[np.arange(len(labels)), labels] -= 1
            weights[matrix] -= self._lr / len(labels) * (errors.T @ means).ravel()
            if len(bias):
                weights[bias] -= self._lr * errors.mean(axis=0)[: len(bias)]
        return weights
