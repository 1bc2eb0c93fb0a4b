"""The SDK that all of tierfed's roles share: the job, the bundle, data readers, the protocol and errors."""

from typing import TYPE_CHECKING

from tierfed.errors import ProtocolError, RunError, TierfedError, UsageError
from tierfed.util.lazy import exports

if TYPE_CHECKING:
    from tierfed.bundle import Bundle
    from tierfed.job import Job
    from tierfed.job.loader import load_job
    from tierfed.site.site import Site
    from tierfed.starter.project import init

__all__ = ["Bundle", "Job", "ProtocolError", "RunError", "Site", "TierfedError", "UsageError", "init", "load_job"]
__getattr__ = exports(
    __name__,
    {
        "Bundle": "bundle",
        "Job": "job.definition",
        "Site": "site.site",
        "load_job": "job.loader",
        "init": "starter.project",
    },
    "broker",
)
