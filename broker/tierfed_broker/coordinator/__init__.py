"""The state machine that opens each round, gives out its tasks, closes it and commits it."""
