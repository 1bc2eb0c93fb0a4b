"""Reading the uploads of a personal job. Whatever model a device trains, its update comes out as the common model's."""

from dataclasses import dataclass, field

import numpy as np

from tierfed.card import Model
from tierfed.compression.codec import Sparse
from tierfed.protocol import upload
from tierfed.protocol.messages import Task
from tierfed.submodels import slices
from tierfed_broker.aggregation import Update
from tierfed_broker.rounds.uploads import DecodedUpload, Sections, UpdateReader, UploadReader, read_floats


@dataclass
class SharedLayersReader(UpdateReader):
    """Reads an update of only those layers that leave the device."""

    common: Model = field(kw_only=True)

    def update_length(self, task: Task) -> int:
        return int(slices.shared(self.model, self.tier(task), task.share or "all").sum())

    def whole_change(self, task: Task, sent: Sparse, sections: Sections) -> Sparse:
        tier = self.common.tier(task.tier)
        places = np.flatnonzero(slices.shared(self.common, tier, task.share or "all"))
        return Sparse(tier.parameters, places[sent.positions], sent.values)


@dataclass
class NoUpdateReader(UploadReader):
    """Stands for a device that shares no layers, so that its round still counts."""

    common: Model = field(kw_only=True)

    def read(self, task: Task, sections: Sections) -> DecodedUpload:
        decoded = super().read(task, sections)
        decoded.update = Update(self.device, task.submodel, self._no_change(task), 1.0, None)
        return decoded

    def _no_change(self, task: Task) -> Sparse:
        return Sparse.zeros(self.common.tier(task.tier).parameters)


class ClassMeansReader(NoUpdateReader):
    """Reads FedGH's upload: the mean features of each class that the device has."""

    def sizes(self, task: Task) -> dict[str, int]:
        head_weights = int(slices.shared(self.model, self.tier(task), "head").sum())
        return {upload.LABELS: upload.labels_size(self.schema.outputs), upload.MEANS: 4 * head_weights}

    def read(self, task: Task, sections: Sections) -> DecodedUpload:
        labels = sections.get(upload.LABELS, b"")
        means = sections.get(upload.MEANS, b"")
        held = np.flatnonzero(upload.decode_labels(labels, self.schema.outputs))
        head = slices.shared_tensors(self.common, "head")[0]
        features = slices.shape_in(head, self.common.tier(task.tier))[1]
        rows = read_floats(means, len(held) * features).reshape(-1, features)
        update = Update(self.device, task.submodel, self._no_change(task), 1.0, None, means=(held, rows))
        return DecodedUpload(update, update_bytes=len(labels) + len(means))
