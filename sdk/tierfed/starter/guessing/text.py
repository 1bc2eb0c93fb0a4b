"""A job for plain text."""

from collections.abc import Sequence
from pathlib import Path

from tierfed.data.csv.dialect import SPACES
from tierfed.data.csv.kinds import describe_columns
from tierfed.data.csv.opening import holds_table, open_table
from tierfed.errors import UsageError
from tierfed.starter.guessing.draft import Draft
from tierfed.starter.guessing.tasks import use_model

CONTEXT = 32


def is_prose(file: Path, encoding: str | None) -> bool:
    """Say whether a file is plain text, and not a table that is named `.txt`."""
    if file.suffix.lower() != ".txt" or holds_table(file):
        return False
    try:
        sheet = open_table(file, encoding=encoding)
        columns = describe_columns(sheet)
        if sheet.delimiter == SPACES:
            return not any(column.kind == "numbers" and len(column.cells) > 1 for column in columns)
        return len(columns) < 2 or not sum(1 for _ in sheet.rows())
    except UsageError:
        return True


def draft_text(draft: Draft, files: Sequence[Path]) -> None:
    draft.say(f"Found plain text in {len(files):,} {'file' if len(files) == 1 else 'files'}.")
    predict_tokens(draft, CONTEXT)
    draft.guess("model.input", [CONTEXT], "the characters from which the next one is predicted")


def predict_tokens(draft: Draft, length: int) -> None:
    """Use a small Transformer to predict the next token."""
    use_model(draft, "transformer", [length], "tokens", size=96, heads=4, hidden=192, layers=2, dropout=0.0)
    draft.set("model.task", "next-token")
    draft.set("train.batch", 8)
    draft.set("train.weight_decay", 0.0)
    draft.set("train.masked_loss", False, "a token that a device lacks is still a wrong answer")
