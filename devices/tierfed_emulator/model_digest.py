"""Telling whether a job's model has changed, whatever its seed, in a fraction of the time that export takes."""

import hashlib

import torch

from tierfed.card import MAIN
from tierfed.data import infer_schema
from tierfed.job import Job
from tierfed.schema import Schema
from tierfed_export import source
from tierfed_export.building import seeded, settle_tiers
from tierfed_export.checks import probe_weights, random_inputs
from tierfed_export.exporter import build_networks

_BATCH = 5


def model_digest(job: Job, schema: Schema) -> str:
    """Digest the model's code, and what that code builds and computes with seed 0.

    The code may read any file and import any package, so its text alone does not say what it does.
    """
    found = hashlib.sha256()
    unseeded = job.model_copy(update={"seed": 0})
    for group in (MAIN, *job.groups):
        own = unseeded.for_group(group)
        own_schema = schema if group == MAIN else infer_schema(own)
        with seeded(0), source.load(own, own_schema) as code:
            networks, _ = build_networks(code, settle_tiers(code, own), own_schema)
            for network in networks.values():
                for tensor in (*network.module.parameters(), *network.module.buffers()):
                    found.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes())
                found.update(repr((network.dropouts, network.frozen)).encode())
            widest = next(iter(networks.values()))
            with source.users_code("the model failed on random samples", "It must take any batch of model.input"):
                step = widest.run("train", random_inputs(widest, "train", probe_weights(widest), _BATCH, draw=0))
        # The last digits depend on the processor, and on how many threads add the numbers up.
        found.update(f"{step['loss']:.4g} {step['gradient'].double().norm():.4g}".encode())
        found.update(repr(sorted(code.files.items())).encode())
    return found.hexdigest()
