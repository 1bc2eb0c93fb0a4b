"""Guessing a job from a user's files, for `tierfed init --data`. Start with `drafting`."""
