"""Tracing without loading torch's compiler, `torch._dynamo`, which would take a fifth of a small model's export.

Tensors without data want only three of its settings, and the decorator that hides a function from it. Whatever else
needs the compiler still loads it, and nothing in torch stays changed.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
import torch._compile
from torch._subclasses.fake_tensor import FakeTensorMode

_COMPILER = "torch._dynamo"
_CONFIG = "torch._dynamo.config"


class _StandIn:
    """Stands for a module that is not loaded. Asked for anything that it does not know, it loads that module."""

    def __init__(self, name: str, **known: object) -> None:
        vars(self).update(known, __name__=name, __spec__=None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._load(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._load(), name, value)

    def _load(self) -> object:
        _withdraw()
        return import_module(self.__name__)


_config: Any = _StandIn(
    _CONFIG, fake_tensor_cache_enabled=False, fake_tensor_cache_crosscheck_enabled=False, _custom_ops_profile=None
)
_compiler = _StandIn(_COMPILER, config=_config)


@contextmanager
def compiler_deferred() -> Iterator[None]:
    """Inside this context, tensors without data do not load the compiler."""
    if _COMPILER in sys.modules or "_dynamo" in vars(torch):
        yield
        return
    vars(torch)["_dynamo"] = _compiler
    vars(torch._compile)["getattr"] = _hidden_form
    try:
        yield
    finally:
        _withdraw()


def new_fake_mode() -> FakeTensorMode:
    """Make the mode in which tensors have no data. Its own cache of results is off, since the recorder's is faster."""
    with compiler_deferred():
        if vars(torch).get("_dynamo") is _compiler:
            sys.modules[_CONFIG] = _config
        try:
            mode = FakeTensorMode(allow_non_fake_inputs=True, static_shapes=True)
        finally:
            _withdraw_config()
    mode.cache_enabled = False
    return mode


def _hidden_form(function: Callable[..., Any], name: str, default: object) -> object:
    """Answer `torch._disable_dynamo`, which looks for a function's hidden form before it loads the compiler.

    While there is no compiler to hide from, that is the function itself.
    """
    return getattr(function, name, default if _COMPILER in sys.modules else function)


def _withdraw() -> None:
    vars(torch._compile).pop("getattr", None)
    if vars(torch).get("_dynamo") is _compiler:
        del vars(torch)["_dynamo"]
    _withdraw_config()


def _withdraw_config() -> None:
    if sys.modules.get(_CONFIG) is _config:
        del sys.modules[_CONFIG]
