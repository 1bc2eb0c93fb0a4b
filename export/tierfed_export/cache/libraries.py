"""Telling apart tierfed's own modules, the libraries that it knows, other installed ones, and the user's."""

import os
import sys
import sysconfig
from functools import cache

_KNOWN = {
    *("torch", "functorch", "torchgen", "numpy", "scipy", "sympy", "mpmath", "gmpy2", "networkx", "optree"),
    *("onnx", "onnxruntime", "google", "ml_dtypes", "safetensors"),
    *("PIL", "soundfile", "soxr", "_cffi_backend", "cffi"),
    *("yaml", "markupsafe", "regex", "msgspec", "pydantic_core", "charset_normalizer", "tomli"),
}
"""What these do as they load has no bearing on a model, and the ways in which they read files are followed."""
_OWN = {"tierfed", "tierfed_agent", "tierfed_broker", "tierfed_emulator", "tierfed_export", "tierfed_flash"}
_STANDARD = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), sys.base_prefix + os.sep + "DLLs")


@cache
def is_installed(path: str) -> bool:
    """Say whether a file or folder belongs to the standard library or to an installed package."""
    return path.startswith(_STANDARD) or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))  # noqa: PTH206


def is_own(module: str) -> bool:
    return module.partition(".")[0] in _OWN


def is_known(module: str, file: str) -> bool:
    """Say whether a module is of the standard library, or of a library that export itself may load."""
    package = module.partition(".")[0]
    return (package in _KNOWN or package in sys.stdlib_module_names) and is_installed(file)


def module_files() -> dict[str, str]:
    """Give the file of each module that is loaded, by the module's name."""
    # Asking a lazy module for an attribute would load it.
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {name: file for name, file in files.items() if isinstance(file, str) and os.sep in file}
