"""The gateway's commands, and what they print."""
