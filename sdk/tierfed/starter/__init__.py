"""The starter project that `tierfed init` writes, for the user to edit."""
