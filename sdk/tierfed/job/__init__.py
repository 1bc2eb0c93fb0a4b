"""The job file: its tables, its presets, the rules that span them, and reading it from TOML."""

from tierfed.job.definition import Job

__all__ = ["Job"]
