"""The state machine that talks to the gateway: reports, tasks and downloads."""
