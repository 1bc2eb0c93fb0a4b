"""A wheel of the agent, packed from the copy of tierfed that is running. No index has one."""

import base64
import hashlib
import io
import re
import zipfile
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

_PACKAGES = ("tierfed", "tierfed_agent")
_FOR_AGENT = re.compile(r"""([^;]+)(?:; *extra == ['"](?:agent|media)['"])?""")


def requirements() -> list[str]:
    """List the requirements of tierfed itself and of its `agent` and `media` extras."""
    return sorted(found[1] for found in map(_FOR_AGENT.fullmatch, distribution("tierfed").requires or ()) if found)


def agent_wheel() -> tuple[str, bytes]:
    """Pack the wheel, and return its file name and contents. The same code always gives the same bytes."""
    contents = {}
    for package in _PACKAGES:
        folder = Path(str(files(package)))
        for path in sorted([*folder.rglob("*.py"), folder / "py.typed"]):
            contents[path.relative_to(folder.parent).as_posix()] = path.read_bytes()
    name = f"tierfed-{distribution('tierfed').version}"
    contents |= {f"{name}.dist-info/{file}": "\n".join([*lines, ""]).encode() for file, lines in _metadata().items()}
    record = f"{name}.dist-info/RECORD"
    entries = [f"{path},sha256={_digest(data)},{len(data)}\n" for path, data in contents.items()]
    contents[record] = "".join([*entries, f"{record},,\n"]).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for file, data in contents.items():
            archive.writestr(zipfile.ZipInfo(file), data, zipfile.ZIP_DEFLATED)
    return f"{name}-py3-none-any.whl", packed.getvalue()


def _metadata() -> dict[str, list[str]]:
    """Give the lines of each file in the wheel's `.dist-info` folder, apart from `RECORD`."""
    installed = distribution("tierfed")
    commands = installed.entry_points.select(group="tierfed.commands")
    return {
        "METADATA": [
            "Metadata-Version: 2.1",
            *(f"{key}: {installed.metadata[key]}" for key in ("Name", "Version", "Summary", "Requires-Python")),
            *(f"Requires-Dist: {requirement}" for requirement in requirements()),
        ],
        "WHEEL": ["Wheel-Version: 1.0", "Generator: tierfed", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": [
            "[console_scripts]",
            "tierfed = tierfed.cli:main",
            "[tierfed.commands]",
            *(f"{entry.name} = {entry.value}" for entry in commands if entry.module.startswith("tierfed_agent.")),
        ],
    }


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
