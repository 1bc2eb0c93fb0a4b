"""Writing a model down as a layer table, from which the C client trains and predicts."""

from tierfed_export.layer_table.calls import NoTable
from tierfed_export.layer_table.recording import layers_of, with_table

__all__ = ["NoTable", "layers_of", "with_table"]
