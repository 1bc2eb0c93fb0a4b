"""The `[split]` table: where a tier is cut for split learning."""

from typing import Self

from pydantic import model_validator

from tierfed.job.fields import Table
from tierfed.protocol.messages import CutBits


class SplitTable(Table):
    """The `[split]` table switches on split learning, and chooses the cut layer."""

    board: str | None = None
    """The board, by name or profile, for whose RAM and link export chooses the cut."""
    cut: str | None = None
    """The first layer that the gateway runs, in place of the one that export would choose."""
    tier: str | None = None
    """The tier that is cut. By default the narrowest."""
    bits: CutBits = 8
    """Bits for each activation and each gradient at the cut layer: 2 to 8, or 32."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.tier and not self.wanted:
            raise ValueError('name the board that is too small, such as board = "stm32f4", or a cut')
        return self

    @property
    def wanted(self) -> bool:
        """Whether the job uses split learning."""
        return self.board is not None or self.cut is not None
