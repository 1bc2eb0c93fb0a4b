"""Board profiles: what a board can do, and what that costs it. A figure with no source is an estimate."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from math import isfinite
from pathlib import Path

import msgspec

from tierfed.errors import UsageError
from tierfed.util.names import suggest

FORMAT = 2
WAKING_FIGURES = ("boot_seconds", "join_seconds", "handshake_seconds")
"""The figures that came with format 2. They matter only to a device with a duty cycle."""
MAX_BYTES = 1 << 16
ESTIMATE = "an estimate"
_LEAST = {"speed": 1, "link": 1, "memory": 1, "battery_wh": 1e-9}
"""The least value of each figure that cannot be zero."""


@dataclass(frozen=True)
class Board:
    """A board's profile gives its speed, memory and link, and the power that they take."""

    speed: float
    """Floating-point operations a second while training."""
    memory: int
    """Bytes free for training."""
    link: float
    """The link's rate in bytes a second, each way."""
    latency: float
    """The link's delay in seconds, one way."""
    active_watts: float
    """The whole board's power while it trains."""
    radio_watts: float
    """The power that sending or receiving adds."""
    battery_wh: float
    """The battery's capacity, if the device has one."""
    idle_watts: float = 0.0
    sleep_watts: float = 0.0
    heat: float = 0.0
    """Degrees above ambient for each watt, once the chip has warmed through."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """Where figures come from, by name."""
    boot_seconds: float = 0.3
    """The time from the end of a sleep until the client runs, at `active_watts`."""
    join_seconds: float = 2.5
    """The time to join the network and get an address, with the radio on."""
    handshake_seconds: float = 1.0
    """The time that the arithmetic of a TLS handshake takes, at `active_watts`."""

    def __post_init__(self) -> None:
        for name in FIGURES:
            least = _LEAST.get(name, 0)
            value = getattr(self, name)
            if not (isfinite(value) and least <= value <= 1e15):
                raise UsageError(f"a board's {name} is {value}; it must be from {least:g} to 1e15")
        if self.idle_watts > self.active_watts:
            raise UsageError("a board's active_watts include its idle_watts, and cannot be fewer")

    @property
    def work_watts(self) -> float:
        """The power that training adds to idling."""
        return self.active_watts - self.idle_watts

    def watts_between_wake_ups(self, seconds: float) -> float:
        """Return the mean power over so many seconds from a disconnection to the next connection."""
        computing = self.boot_seconds + self.handshake_seconds
        joules = computing * self.active_watts + self.join_seconds * (self.idle_watts + self.radio_watts)
        waking = computing + self.join_seconds
        return (joules + self.sleep_watts * max(0.0, seconds - waking)) / max(seconds, waking)

    def to_toml(self, format: int = FORMAT) -> str:
        """Return the text of a profile file for this board."""
        names = [name for name in FIGURES if format > 1 or name not in WAKING_FIGURES]
        lines = [f"{name} = {getattr(self, name)!r}" for name in names]
        sources = [f"{name} = {json.dumps(self.sources.get(name, ESTIMATE), ensure_ascii=False)}" for name in names]
        return "\n".join([f"format = {format}", *lines, "", "[sources]", *sources, ""])


FIGURES = tuple(figure.name for figure in fields(Board) if figure.name != "sources")

_PI4 = dict.fromkeys(
    ("active_watts", "idle_watts", "sleep_watts"),
    "Raspberry Pi's table of typical power requirements: 1.2 A under stress, 0.6 A idle and 23 mA halted, at 5.1 V",
)
_ZERO2 = {"idle_watts": "CNX Software's measurement of December 2021: 120 mA at 5 V"}
_ESP32 = {"memory": "ESP-IDF's memory types: at most 160 KB can be allocated statically"}
_MEASURED_BY_ESPRESSIF = "ESP-IDF 5.5's Wi-Fi low-power guide, for the module alone at 3.3 V"
_ESP32_S3 = {
    "idle_watts": f"{_MEASURED_BY_ESPRESSIF}: 40.1 mA in modem sleep",
    "sleep_watts": f"{_MEASURED_BY_ESPRESSIF}: 6.8 µA in deep sleep",
}
_ESP32_C3 = {
    "idle_watts": f"{_MEASURED_BY_ESPRESSIF}: 21.5 mA in modem sleep",
    "sleep_watts": f"{_MEASURED_BY_ESPRESSIF}: 4.8 µA in deep sleep",
}
_PICO_W = {"memory": "an Arduino-Pico 5.1 build in rp2040js: TLS leaves about 150 kB, and a sketch needs some of that"}
_AWAKE = {
    "server": Board(50e9, 16_000_000_000, 100e6, 0.001, 120.0, 2.0, 500.0, 50.0, 5.0, 0.3),
    "pi5": Board(12e9, 3_500_000_000, 10e6, 0.005, 8.0, 1.0, 37.0, 3.0, 0.1, 6.0),
    "pi4": Board(4e9, 1_600_000_000, 5e6, 0.005, 6.1, 1.0, 37.0, 3.1, 0.12, 8.0, _PI4),
    "pi-zero2": Board(1e9, 300_000_000, 2e6, 0.008, 2.2, 0.6, 9.0, 0.6, 0.2, 18.0, _ZERO2),
    "esp32": Board(30e6, 160_000, 250e3, 0.015, 0.22, 0.6, 3.7, 0.1, 5e-5, 40.0, _ESP32),
    "esp32-s3": Board(40e6, 200_000, 250e3, 0.015, 0.25, 0.6, 3.7, 0.132, 2.2e-5, 40.0, _ESP32_S3),
    "esp32-s3-psram": Board(20e6, 2_000_000, 250e3, 0.015, 0.3, 0.6, 3.7, 0.14, 2.2e-5, 40.0),
    "esp32-c3": Board(3e6, 130_000, 250e3, 0.015, 0.1, 0.6, 3.7, 0.071, 1.6e-5, 40.0, _ESP32_C3),
    "pico-w": Board(2e6, 140_000, 250e3, 0.015, 0.12, 0.3, 3.7, 0.08, 0.005, 40.0, _PICO_W),
    "pico-2-w": Board(25e6, 400_000, 250e3, 0.015, 0.12, 0.3, 3.7, 0.08, 0.005, 40.0),
    "stm32f4": Board(25e6, 110_000, 11.5e3, 0.005, 0.2, 0.05, 3.7, 0.06, 0.001, 40.0),
    "nrf51": Board(0.3e6, 11_376, 11.5e3, 0.005, 0.015, 0.003, 0.7, 0.003, 1e-5, 40.0),
    "rp2040": Board(2e6, 240_000, 11.5e3, 0.005, 0.12, 0.005, 3.7, 0.08, 0.005, 40.0),
    "riscv": Board(3e6, 240_000, 11.5e3, 0.005, 0.1, 0.005, 3.7, 0.071, 1.6e-5, 40.0),
}
_ESP32_WAKING = {
    "boot_seconds": "Thorsten von Eicken's trace of an ESP32 that leaves deep sleep, of November 2018: about 270 ms",
    "handshake_seconds": "the mean of 55,000 handshakes on an ESP32, in micropython-esp32's issue 131: 1.08 s",
}
_ESP32_S3_WAKING = {"handshake_seconds": "ESP-IDF's issue 10523: over 3 s on an ESP32-S3 that verifies a certificate"}
_WAKING: dict[str, tuple[float, float, float, dict[str, str]]] = {
    "server": (60.0, 2.0, 0.002, {}),
    "pi5": (15.0, 5.0, 0.005, {}),
    "pi4": (25.0, 5.0, 0.01, {}),
    "pi-zero2": (35.0, 5.0, 0.03, {}),
    "esp32": (0.27, 2.5, 1.08, _ESP32_WAKING),
    "esp32-s3": (0.3, 2.5, 3.0, _ESP32_S3_WAKING),
    "esp32-s3-psram": (0.5, 2.5, 3.0, _ESP32_S3_WAKING),
    "esp32-c3": (0.3, 2.5, 3.0, {}),
    "pico-w": (1.0, 4.0, 5.0, {}),
    "pico-2-w": (1.0, 4.0, 2.0, {}),
    "stm32f4": (0.01, 0.0, 0.0, {}),
    "nrf51": (0.01, 0.0, 0.0, {}),
    "rp2040": (0.01, 0.0, 0.0, {}),
    "riscv": (0.01, 0.0, 0.0, {}),
}
"""Each board's seconds to boot, to join and for a handshake, and their sources. A bridged board has no network."""


def _with_waking(board: Board, boot: float, join: float, handshake: float, sources: Mapping[str, str]) -> Board:
    sources = {**board.sources, **sources}
    return replace(board, boot_seconds=boot, join_seconds=join, handshake_seconds=handshake, sources=sources)


BOARDS = {name: _with_waking(board, *_WAKING[name]) if name in _WAKING else board for name, board in _AWAKE.items()}
MICROCONTROLLERS = (
    "esp32",
    "esp32-s3",
    "esp32-s3-psram",
    "esp32-c3",
    "pico-w",
    "pico-2-w",
    "stm32f4",
    "nrf51",
    "rp2040",
    "riscv",
)


def find_board(name: str, folder: Path = Path(), boards: Mapping[str, Board] = BOARDS) -> Board:
    """Return the board of this name, or read one from a profile's `.toml` file."""
    if name in boards:
        return boards[name]
    if not name.lower().endswith(".toml"):
        raise UsageError(f"there is no board {name!r}; name a profile's .toml file, or {suggest(name, boards)}")
    import tomllib  # An agent with no profile file is spared its memory.

    path = folder / Path(name.replace("\\", "/")).expanduser()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"it is over {MAX_BYTES:,} bytes")
        keys = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if str(keys.pop("format", FORMAT)) not in map(str, range(1, FORMAT + 1)):
            raise UsageError(f"it is not in format {FORMAT} or an earlier one; upgrade tierfed")
        if unknown := next((key for key in keys if key not in (*FIGURES, "sources")), None):
            raise UsageError(f"unknown key {unknown!r}; {suggest(unknown, FIGURES)}")
        return msgspec.convert(keys, Board, strict=False)
    except OSError as error:
        raise UsageError(f"cannot read the profile {path}: {error.strerror}. `tierfed profile` writes one") from error
    except (ValueError, RecursionError, UsageError) as error:
        raise UsageError(f"the profile {path} cannot be used: {error}") from error
