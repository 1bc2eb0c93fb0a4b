"""Compiling the C client, as a chip's image or as a program."""

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tierfed.errors import UsageError
from tierfed.util.names import suggest
from tierfed_flash import pico_sdk
from tierfed_flash.bare_metal import STOCK_IMAGES, TARGETS, find_target
from tierfed_flash.build_cache import cached, run, version
from tierfed_flash.chips import CHIPS, KB, Chip

FIRMWARE = (Path(__file__).parent / "firmware").resolve()
CORE = FIRMWARE / "core"
PORTS = FIRMWARE / "ports"
STRICT = ("-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror")

_SMALL = (
    "-Os",
    "-g",
    "-flto",
    "-fno-move-loop-invariants",
    "-fno-caller-saves",
    "-fno-tree-switch-conversion",
    "-fno-inline-functions-called-once",
    "-fno-thread-jumps",
    "-fira-region=one",
    "-fno-math-errno",
    "-ffunction-sections",
    "-fdata-sections",
    "-Wl,--gc-sections",
)
_FREESTANDING = ("-nostartfiles", "-Wl,--nmagic")
_INNER_LOOPS = ("linear", "linear_fast", "depthwise", "sliding", "patch", "product", "planes_fast")
_OTHER_LOOPS = ("vectors", "activations", "norm", "sgd", "input", "join", "transposed", "survey")
_ROOM_FOR_FAST = 128 * KB
_NEED_ANNEX = ("TF_FAST", "TF_ACCUMULATE")
"""A chip that has an annex needs it for these parts. A board may keep samples there, so they must be asked for."""
_BARE_METAL = PORTS / "bare-metal"


def posix_sources() -> list[Path]:
    """List the POSIX client's files. Copied into one folder, they build with `cc -std=c99 -O2 *.c -lm`."""
    return _files(CORE, PORTS / "common", PORTS / "posix")


def tls_sources() -> list[Path]:
    """List the files that add TLS to those. They need `-DTF_TLS=1`, and mbedTLS's three libraries."""
    return _files(PORTS / "mbedtls")


def posix_program() -> Path:
    """Compile the POSIX client for this machine."""
    return compiled("cc", posix_sources(), ["-O2", "-fno-math-errno"], "tierfed-client")


def image(
    chip: str, *, arena: int | None = None, main: Path | None = None, switches: Mapping[str, bool] | None = None
) -> Path:
    """Compile a chip's firmware image, as an ELF file.

    Its arena is all the RAM that is left, or `arena` bytes. `main` replaces the stock application. `switches` turn
    the client's optional parts on or off, as `{"TF_ADAM": False}` does.
    """
    if chip not in STOCK_IMAGES:
        raise UsageError(f"there is no bare-metal image for {chip!r}; {suggest(chip, STOCK_IMAGES)}")
    if arena is not None and not 0 < arena < 1 << 28:
        raise UsageError(f"an arena of {arena:,} bytes does not fit the {chip}'s RAM")
    layout = CHIPS[chip]
    main = main or _BARE_METAL / "main.c"
    switches = switches or {}
    uses_annex = any(switches.get(name) for name in _NEED_ANNEX)
    if layout.annex and not uses_annex:
        switches = {**dict.fromkeys(_NEED_ANNEX, False), **switches}
    defines = _defines(layout, switches)
    symbols = {"image_address": layout.image.address, "image_size": layout.image.size, "arena_size": arena or 0}
    if chip == "rp2040":
        return pico_sdk.image(FIRMWARE, main, defines, symbols)

    target = TARGETS[chip]
    symbols |= {"ram_address": target.ram.address, "ram_size": target.ram.size, "stack_size": target.stack}
    placing = "in_image.ld"
    if layout.annex and uses_annex:
        placing = "in_annex.ld"
        symbols |= {"annex_address": layout.annex.address, "annex_size": layout.annex.size}
    folders = dict.fromkeys((CORE, PORTS / "common", _BARE_METAL, PORTS / target.architecture.folder, PORTS / chip))
    sources = [path for path in _files(*folders) if path != _BARE_METAL / "main.c"]
    linking = [f"-Wl,--defsym={name}={value:#x}" for name, value in symbols.items()]
    return for_chip(chip, [*sources, main, _BARE_METAL / placing, _BARE_METAL / "image.ld"], [*defines, *linking])


def image_beside_samples(chip: str, size: int, arena: int | None = None) -> Path:
    """Compile the fastest stock image that leaves room for so many bytes of new samples.

    With none, the board keeps those that it has, and they may fill their region.
    """
    has_free_annex = size and chip in CHIPS and CHIPS[chip].annex and not CHIPS[chip].samples_reach_annex(size)
    return image(chip, arena=arena, switches=dict.fromkeys(_NEED_ANNEX, True) if has_free_annex else None)


def _defines(chip: Chip, switches: Mapping[str, bool]) -> list[str]:
    """List the flags that define the flash layout and the switches.

    Only a chip with flash for its state sleeps, and only one with room for them has the fast kernels.
    """
    defines = chip.defines
    for name, region in (("STATE", chip.state), ("LOG", chip.log)):
        if region:
            defines += [f"-DTF_{name}_ADDRESS={region.address:#x}u", f"-DTF_{name}_SIZE={region.size:#x}u"]
    known = re.findall(r"^#ifndef (TF_\w+)\n#define \1 ", (CORE / "tf_port.h").read_text(), re.MULTILINE)
    for name in switches:
        if name not in known:
            raise UsageError(f"the C client has no switch {name!r}; {suggest(name, known)}")
    has_room = (chip.annex or chip.image).size >= _ROOM_FOR_FAST
    chosen = {"TF_SLEEP": chip.state is not None, "TF_FAST": has_room, **switches}
    return [*defines, *(f"-D{name}={int(is_on)}" for name, is_on in chosen.items())]


def for_chip(chip: str, sources: Sequence[Path], flags: Sequence[str] = ()) -> Path:
    """Compile any sources into an ELF file, as the chip's image is compiled.

    The inner loops are optimized for speed only on a chip with an FPU: without one, unrolling would gain nothing.
    With the fast kernels, so are the other loops over a batch.
    """
    target = find_target(chip)
    names = _INNER_LOOPS if "-DTF_FAST=0" in flags else _INNER_LOOPS + _OTHER_LOOPS
    fast = [CORE / f"tf_{name}.c" for name in names if "-mfloat-abi=hard" in target.flags]
    options = [*target.flags, *target.architecture.flags, *_SMALL, *_FREESTANDING, *flags]
    return compiled(target.architecture.compiler, sources, options, f"{chip}.elf", fast=fast)


def compiled(
    compiler: str, sources: Sequence[Path], flags: Sequence[str], name: str, *, fast: Sequence[Path] = ()
) -> Path:
    """Compile and link C files with libm. `.ld` sources are the linker scripts, and the `fast` sources get -O2.

    Headers are found beside any source, in the core and in `ports/common`.
    """
    sources = [source.resolve() for source in sources]
    if missing := [source for source in sources if not source.is_file()]:
        raise UsageError(f"there is no source file {missing[0]}")
    folders = list(dict.fromkeys([*(source.parent for source in sources), CORE, PORTS / "common"]))
    headers = [(path.name, path.read_bytes()) for folder in folders for path in sorted(folder.glob("*.h"))]
    toolchain = (compiler, version(compiler))

    def translate(source: Path) -> Path:
        options = [*STRICT, *(flag for flag in flags if not flag.startswith("-Wl,"))]
        if source in fast:
            options.append("-O2")
        command = [compiler, *options, *(f"-I{folder}" for folder in folders), "-c", str(source)]
        return _cached_output(command, f"{source.stem}.o", (toolchain, options, headers, source.read_bytes()))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(translate, [source for source in sources if source.suffix == ".c"]))
    scripts = [source for source in sources if source.suffix == ".ld"]
    command = [compiler, *flags, *(f"-T{script}" for script in scripts), *map(str, objects), "-lm"]
    return _cached_output(command, name, (toolchain, list(flags), objects, [script.read_bytes() for script in scripts]))


def _cached_output(command: list[str], name: str, inputs: object) -> Path:
    """Return the file that a command writes. The command is run only if these inputs are new."""
    return cached(name, inputs, lambda output: run([*command, "-o", output]))


def _files(*folders: Path) -> list[Path]:
    return [path for folder in folders for path in sorted(folder.glob("*.[ch]"))]
