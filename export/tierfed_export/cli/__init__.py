"""The `tierfed export` command, and what it prints."""
