"""From a trained run to files for applications: ONNX, TFLite, C arrays and a torch state dict."""

from typing import TYPE_CHECKING

from tierfed.util.lazy import exports

if TYPE_CHECKING:
    from tierfed_release.releasing import release
    from tierfed_release.report import Release, Skipped

__all__ = ["Release", "Skipped", "release"]
__getattr__ = exports(__name__, {"release": "releasing", "Release": "report", "Skipped": "report"}, "broker")
