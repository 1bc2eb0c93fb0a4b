"""Which jobs can have baselines, and the job that a baseline runs."""

from math import ceil

from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.job.tables.compress import CompressTable
from tierfed.job.tables.energy import EnergyTable
from tierfed.job.tables.operations import LimitsTable, SitesTable
from tierfed.job.tables.privacy import PrivacyTable
from tierfed.job.tables.round import RoundTable
from tierfed.job.tables.score import ScoreTable
from tierfed.job.tables.server import ServerTable
from tierfed.job.tables.slicing import SlicingTable
from tierfed.protocol.messages import MAX_STEPS
from tierfed.training.batches import count_steps
from tierfed_broker.state.records import RunRecord

DAY = 86400.0
"""A baseline's deadline in emulated seconds, which is so long that no task is cut short."""


def check_baselines(job: Job) -> None:
    """Refuse a job whose fleet cannot be set beside baselines."""
    if job.is_personal:
        raise UsageError(
            "baselines are set beside each tier's shared model, and with [personal] or [groups] each device has a "
            "model of its own; drop --baselines, or use `tierfed compare` with a policy that has method=local"
        )
    if not job.data.test and job.privacy.epsilon:
        raise UsageError(
            "baselines need samples to be scored on, and under privacy.epsilon the devices hold none out; "
            'add test = "FILE" under [data]'
        )


def pooled_steps(job: Job, record: RunRecord, samples: dict[str, int]) -> int:
    """Count the steps that the job asked of the whole fleet in a mean round. `samples` has each device's number."""
    train = job.train
    epochs = train.epochs or (0 if train.steps else 1)
    total = 0
    for name, count in samples.items():
        total += record.devices[name].updates * count_steps(count, train.batch, epochs, train.steps or 0)
    return min(max(1, ceil(total / max(1, record.rounds))), MAX_STEPS)


def baseline_job(job: Job, tier: str, rounds: int, steps: int | None = None) -> Job:
    """Return the job for a single device of that tier. With `steps`, it takes so many in each round.

    The model, the seed and the SGD settings stay. Whatever exists only because there is a fleet is switched off.
    """
    train = {
        "max_work": 1.0,
        "proximal": 0.0,
        "gradient_rounds": False,
        "masked_loss": False,  # Nobody else will train the outputs for the labels that this device lacks.
    }
    work = {"steps": steps, "epochs": None} if steps else {}
    is_widest = job.tiers[tier] == max(job.tiers.values())
    slicing = SlicingTable(
        units="prefix",
        assignment="fixed",
        ordered_dropout=False,
        finish=0.0 if is_widest else job.slicing.finish,  # The widest tier is never fine-tuned.
        finish_lr=job.slicing.finish_lr,
    )
    round = RoundTable(
        devices=1, selection="random", masked_rows=False, deadline=DAY, report_every=DAY, evaluate_every=rounds
    )
    return job.model_copy(
        update={
            "rounds": rounds,
            "target": None,
            "data": job.data.model_copy(update={"holdout": 0.0}),  # It is given only the samples to train on.
            "train": job.train.model_copy(update=train | work),
            "slicing": slicing,
            "round": round,
            "compress": CompressTable(density=1.0, bits=32, download_bits=32),
            "server": ServerTable(optimizer="sgd"),
            "limits": LimitsTable(clip=0, share=0, screen=False, samples=2**31, steps=2**31),
            "energy": EnergyTable(step_down=False),
            "score": ScoreTable(),
            "privacy": PrivacyTable(),
            "sites": SitesTable(),
            "fleet": (),
            "fault": (),
        }
    )
