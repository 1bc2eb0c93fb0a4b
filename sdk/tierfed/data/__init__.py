"""Reading a device's samples, so that every device sees the same columns and the same classes."""

from tierfed.data.dataset import Dataset
from tierfed.data.inferred_schema import infer_schema
from tierfed.data.reading import as_dataset, read_data
from tierfed.data.tokens import encode_text

__all__ = ["Dataset", "as_dataset", "encode_text", "infer_schema", "read_data"]
