"""The `tierfed flash` and `tierfed bridge` commands."""
