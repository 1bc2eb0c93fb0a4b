"""The real agent and the real C client, on emulated boards."""
