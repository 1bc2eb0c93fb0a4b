"""What an agent must remember across a restart."""

from dataclasses import dataclass, field, replace

from tierfed.card import Model
from tierfed.catalog import Catalog
from tierfed.protocol.messages import Result
from tierfed.schema import Schema
from tierfed.submodels.growth import Growth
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
    """A finished task that awaits its verdict, which is the gateway's word on whether it used the result."""

    result: Result
    upload: bytes
    residual: Residual
    """The new error-feedback residual. This and `own` take effect only if the gateway uses the result."""
    own: Residual = field(default_factory=Residual)


@dataclass(frozen=True)
class AgentState:
    """All that an agent saves. It is never changed, but replaced as a whole."""

    run: str | None = None
    residual: Residual = field(default_factory=Residual)
    """The error-feedback residual: what compression has left unsent."""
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
        source = AgentState()
        earlier = self.earlier
        if self._belongs_to(run):
            source = self
        else:
            if self.earlier and self.earlier._belongs_to(run):  # The operator has switched back.
                source = self.earlier
                earlier = None
            has_worked = self.last or self.pending or len(self.own.values)
            if has_worked:
                earlier = replace(self, protection=Protection(), earlier=None)
        if source.run != run:  # After a rollback, the error-feedback residual no longer applies.
            source = AgentState(run, own=source.own)
        return replace(source, protection=self.protection, earlier=earlier)

    def inheriting(self, model: Model, schema: Schema) -> "AgentState":
        """Return the state with the personal layers of the run before, if this model has grown from that one's."""
        earlier = self.earlier
        if len(self.own.values) or not (earlier and len(earlier.own.values)):
            return self
        for ancestor in model.ancestors:
            if earlier._belongs_to(ancestor.run):
                own = earlier.own
                moved = Growth(ancestor, model, schema).coordinates
                return replace(self, own=Residual.of(moved[own.coordinates], own.values, own.tier))
        return self

    def settled(self, used: bool) -> "AgentState":
        """Return the state after the verdict on the pending result."""
        if not self.pending:
            return self
        state = replace(self, pending=None, last=self.pending.result.task)
        if not used:
            return state
        # Of an earlier run, only the personal layers are worth their memory once this run is under way.
        earlier = self.earlier
        if earlier:
            earlier = AgentState(earlier.run, last=earlier.last, own=earlier.own)
        return replace(state, residual=self.pending.residual, own=self.pending.own, earlier=earlier)

    def withholding(self) -> "AgentState":
        """Return the state without any upload that is waiting. Its verdict still counts, if it was sent before."""
        pending = replace(self.pending, upload=b"") if self.pending else None
        earlier = self.earlier.withholding() if self.earlier else None
        return replace(self, pending=pending, earlier=earlier)

    def _belongs_to(self, run: str) -> bool:
        """Say whether this state is of that run. A rollback or a restore changes only what follows the name's dot."""
        return (self.run or "").partition(".")[0] == run.partition(".")[0]
