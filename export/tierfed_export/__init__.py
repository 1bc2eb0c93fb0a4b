"""From a PyTorch model to a bundle whose graphs train without PyTorch."""

from typing import TYPE_CHECKING

from tierfed.util.lazy import exports

if TYPE_CHECKING:
    from tierfed_export.exporter import export
    from tierfed_export.fit import fit_board

__all__ = ["export", "fit_board"]
__getattr__ = exports(__name__, {"export": "exporter", "fit_board": "fit"}, "export")
