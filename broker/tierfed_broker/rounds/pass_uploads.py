"""Checking and decoding the uploads of `count` and `sum` tasks."""

from tierfed.errors import ProtocolError
from tierfed.heads.census import Census
from tierfed.heads.features import FeatureSums
from tierfed.heads.fit import FitSums
from tierfed.heads.layout import HeadLayout
from tierfed.heads.sampling import most_rows
from tierfed.protocol import upload
from tierfed.protocol.messages import Task
from tierfed_broker.rounds.uploads import DecodedUpload, Sections, UploadReader


class CensusReader(UploadReader):
    """Reads the number of samples of each class."""

    def sizes(self, task: Task) -> dict[str, int]:
        return {upload.COUNTS: Census.size(self.schema.outputs, self.is_one_device)}

    def read(self, task: Task, sections: Sections) -> DecodedUpload:
        decoded = super().read(task, sections)
        section = sections.get(upload.COUNTS, b"")
        decoded.census = Census.decode(section, self.schema.outputs, self.is_one_device)
        decoded.sums_bytes = len(section)
        return decoded


class PassReader(UploadReader):
    """Reads the batch-norm statistics, the feature sums and the fit that a `sum` task asks for."""

    def sizes(self, task: Task) -> dict[str, int]:
        sizes = {}
        if task.moments:
            sizes[upload.norm_section(task.tier)] = upload.norm_size(self.tier(task).norm_channels)
        for name, layout in self._layouts(task).items():
            sizes[upload.features_section(name)] = FeatureSums.size(layout, layout.classes)
        if task.fit:
            sizes[upload.FIT] = FitSums.size(self.schema.outputs)
        return sizes

    def read(self, task: Task, sections: Sections) -> DecodedUpload:
        decoded = super().read(task, sections)
        if task.moments and (section := sections.get(upload.norm_section(task.tier))):
            most_samples = task.samples if self.is_one_device else 2**32
            decoded.norms[task.tier] = upload.decode_norm(section, self.tier(task).norm_channels, most_samples)
            decoded.norm_bytes = len(section)
        for name, layout in self._layouts(task).items():
            if section := sections.get(upload.features_section(name)):
                sums = FeatureSums.decode(section, layout, self.is_one_device)
                self._check_samples(task, sums.samples)
                decoded.sums_bytes += len(section)
                if sums.samples:
                    decoded.features[name] = sums
        if task.fit and (section := sections.get(upload.FIT)):
            fit = FitSums.decode(section, self.schema.outputs)
            self._check_samples(task, fit.samples)
            decoded.sums_bytes += len(section)
            decoded.fit = fit if fit.samples else None
        return decoded

    def _layouts(self, task: Task) -> dict[str, HeadLayout]:
        """Return the head of each tier whose features the task asks for."""
        names = task.tiers if task.features else []
        return {name: HeadLayout.of(self.model, self.model.tier(name)) for name in names}

    def _check_samples(self, task: Task, samples: float) -> None:
        most = most_rows(task.samples, self.schema.outputs)
        if samples > most and self.is_one_device:
            raise ProtocolError(f"sums over {samples:,.0f} samples, where the task asked for up to {most:,}")
