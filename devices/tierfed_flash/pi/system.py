"""What decides which client a Pi gets, and which builds of its dependencies."""

from dataclasses import dataclass


@dataclass(frozen=True)
class System:
    """A Pi's architecture and its version of Python."""

    machine: str
    bits: int
    """The word size of its programs. A 32-bit Raspberry Pi OS may well run a 64-bit kernel."""
    python: str

    @property
    def runs_agent(self) -> bool:
        """Whether it gets the Python agent, and not the C client. onnxruntime has no 32-bit build."""
        return self.bits == 64

    @property
    def client(self) -> str:
        return f"the agent for Python {self.python}" if self.runs_agent else "the C client for 32-bit systems"


BOOKWORM = System("aarch64", 64, "3.11")
TRIXIE = System("aarch64", 64, "3.13")
