"""Make the data of job.toml from the word-level WikiText-2 download, or that of small.toml from any text.

python prepare.py path/to/wikitext-2
python prepare.py path/to/shakespeare.txt
"""

import argparse
from pathlib import Path

import numpy as np

WINDOW = 64
DEVICES = 100


def words(path: Path) -> list[str]:
    with path.open(encoding="utf-8") as file:
        return [word for line in file for word in (*line.split(), "<eos>")]


def wikitext(folder: Path, out: Path) -> None:
    train, test = (words(folder / f"wiki.{part}.tokens") for part in ("train", "test"))
    tokens = {word: token for token, word in enumerate(dict.fromkeys(train + test))}
    each = len(train) // (DEVICES * WINDOW)  # A device holds one unbroken stretch of the text.
    x = np.array([tokens[word] for word in train[: DEVICES * each * WINDOW]]).reshape(-1, WINDOW)
    np.savez_compressed(out / "train.npz", x=x, device=np.arange(DEVICES).repeat(each))
    np.savez_compressed(out / "test.npz", x=[tokens[word] for word in test])
    (out / "words.txt").write_text("\n".join([*tokens, "<mask>", ""]), encoding="utf-8")
    print(f"vocabulary = {len(tokens) + 1}")


def characters(path: Path, out: Path) -> None:
    text = path.read_text(encoding="utf-8-sig")
    part = len(text) // 20
    for name, piece in (("train", text[: -2 * part]), ("valid", text[-2 * part : -part]), ("test", text[-part:])):
        (out / f"{name}.txt").write_text(piece, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("download", type=Path, help="the folder that holds wiki.train.tokens, or a text file")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    try:
        (wikitext if arguments.download.is_dir() else characters)(arguments.download, arguments.out)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
