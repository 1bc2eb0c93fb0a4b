"""What an agent must remember across a restart."""

from dataclasses import dataclass, field, replace

from tierfed.catalog import Catalog
from tierfed.protocol.messages import Result
from tierfed_agent.storage.protection import Protection
from tierfed_agent.storage.residual import Residual


@dataclass(frozen=True)
class Keep:
    """An action of the agent: make these the device's models."""

    catalog: Catalog
    contents: dict[str, bytes]
    """The files that the device did not have, by digest."""


@dataclass(frozen=True)
class Pending:
    """A finished task that awaits its verdict."""

    result: Result
    upload: bytes
    residual: Residual
    """This and `own` take effect only if the gateway uses the result."""
    own: Residual = field(default_factory=Residual)


@dataclass(frozen=True)
class AgentState:
    run: str | None = None
    residual: Residual = field(default_factory=Residual)
    pending: Pending | None = None
    last: str | None = None
    """The last task that had its verdict."""
    own: Residual = field(default_factory=Residual)
    """In a personal job, the weights that never leave the device."""
    protection: Protection = field(default_factory=Protection)
    """What the device holds every gateway to. It belongs to the device, and outlasts any run."""
    earlier: "AgentState | None" = None
    """What the device had in the last other run that it worked in, in case the operator switches back."""

    def in_run(self, run: str) -> "AgentState":
        """Return the state with which the device takes part in that run."""
        if self._belongs_to(run):
            source = self
            earlier = self.earlier
        else:
            source = self.earlier if self.earlier and self.earlier._belongs_to(run) else AgentState()
            has_worked = self.last or self.pending or len(self.own.values)
            if has_worked:
                earlier = replace(self, protection=Protection(), earlier=None)
            else:
                earlier = None if source is self.earlier else self.earlier
        if source.run != run:  # After a rollback, what was owed to the model no longer applies.
            source = AgentState(run, own=source.own)
        return replace(source, protection=self.protection, earlier=earlier)

    def settled(self, used: bool) -> "AgentState":
        """Return the state after the verdict on the pending result."""
        if not self.pending:
            return self
        state = replace(self, pending=None, last=self.pending.result.task)
        if not used:
            return state
        # Of an earlier run, only the personal layers are worth their memory once this run is under way.
        earlier = self.earlier and AgentState(self.earlier.run, last=self.earlier.last, own=self.earlier.own)
        return replace(state, residual=self.pending.residual, own=self.pending.own, earlier=earlier)

    def withholding(self) -> "AgentState":
        """Return the state without any upload that is waiting. Its verdict still counts, if it was sent before."""
        pending = self.pending and replace(self.pending, upload=b"")
        return replace(self, pending=pending, earlier=self.earlier and self.earlier.withholding())

    def _belongs_to(self, run: str) -> bool:
        """A rollback or a restored backup changes only what follows the dot in a run's name."""
        return (self.run or "").partition(".")[0] == run.partition(".")[0]
