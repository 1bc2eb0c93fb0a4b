"""The Arduino library as a folder that stands alone: `python -m tierfed_flash.arduino FOLDER`."""

import argparse
import json
import shutil
from pathlib import Path

from tierfed.errors import UsageError
from tierfed_flash.building import CORE, PORTS

LIBRARY = PORTS / "arduino"


def write_library(folder: Path) -> None:
    """Write the Arduino library into a new or empty folder.

    The core's sources go in `src`, where the Arduino IDE looks for them, and the two projects in `examples`.
    """
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty; name a new folder")
        folder.mkdir(parents=True, exist_ok=True)
        for source in [*LIBRARY.glob("library.*"), *LIBRARY.glob("src/*"), *LIBRARY.glob("examples/*/[!.]*.*")]:
            copy = folder / source.relative_to(LIBRARY)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        for source in [*CORE.glob("*.[ch]"), *PORTS.glob("common/*.[ch]")]:
            shutil.copyfile(source, folder / "src" / source.name)
        manifest = json.loads((LIBRARY / "library.json").read_text())
        del manifest["build"]  # It says where the core lies in the source tree.
        (folder / "library.json").write_text(json.dumps(manifest, indent=2) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error


def main() -> None:
    parser = argparse.ArgumentParser("python -m tierfed_flash.arduino", description="Write out the Arduino library.")
    parser.add_argument("folder", type=Path, help="a new folder, such as ~/Arduino/libraries/Tierfed")
    folder = parser.parse_args().folder
    try:
        write_library(folder)
    except UsageError as error:
        parser.exit(error.exit_code, f"{error}\n")
    print(f"Wrote the library to {folder}. Its projects are in {folder / 'examples'}")


if __name__ == "__main__":
    main()
