"""Telling devices how the job protects them, so that each can hold the gateway to it."""

from msgspec.structs import replace

from tierfed.job import Job
from tierfed.protocol.messages import Hello


def with_protection(hello: Hello, job: Job) -> Hello:
    """Add the job's protection to a greeting. The gateway's own noise is left out, since no device can check it."""
    privacy = job.privacy
    hello = replace(hello, masked=privacy.secure_aggregation)
    if privacy.secure_aggregation:
        hello = replace(hello, cohort=job.round.devices)
    if privacy.noise_on == "device":
        hello = replace(hello, epsilon=privacy.epsilon, delta=privacy.delta, noise=privacy.noise or 0.0)
    return hello
