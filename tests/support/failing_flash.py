"""Storage for the C client, in memory."""

import ctypes
from ctypes import CFUNCTYPE, c_bool, c_int, c_size_t, c_void_p

import numpy as np

_Erase = CFUNCTYPE(c_bool, c_void_p, c_int, c_size_t)
_Write = CFUNCTYPE(c_bool, c_void_p, c_int, c_size_t, c_void_p)


class Flash(ctypes.Structure):
    """A `tf_storage` whose power fails after so many operations. That last one is done by half."""

    _fields_ = (
        ("context", c_void_p),
        ("slots", c_void_p * 2),
        ("size", c_size_t),
        ("erase", _Erase),
        ("write", _Write),
    )

    def __init__(self, size=2048):
        self.memory = np.zeros((2, size), np.uint8)
        self.left = np.inf
        super().__init__(
            None, (*(slot.ctypes.data for slot in self.memory),), size, _Erase(self._erase), _Write(self._write)
        )

    def _change(self, cells, values):
        self.left -= 1
        if self.left >= -1:
            done = np.random.default_rng(0).random(len(cells)) < (1 if self.left >= 0 else 0.5)
            cells[done] = values[done]
        return True

    def _erase(self, _, slot, size):
        return self._change(self.memory[slot, :size], np.full(size, 255))

    def _write(self, _, slot, offset, block):
        cells = self.memory[slot, offset : offset + 32]
        return self._change(cells, cells & np.frombuffer(ctypes.string_at(block, 32), np.uint8))
