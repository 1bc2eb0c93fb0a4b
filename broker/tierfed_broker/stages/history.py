"""Counting a merged round, and adding it to the history."""

from statistics import fmean

from tierfed_broker.rounds.round import Round
from tierfed_broker.state.device_registry import DeviceRegistry
from tierfed_broker.status import RoundStatus


def note_losses(round: Round, registry: DeviceRegistry) -> None:
    """Keep the loss that each of the round's devices has told, for selection by loss."""
    for name, assignment in round.accepted.items():
        registry.told_loss(name, assignment.result.loss if assignment.result else None)


def add_to_history(round: Round, registry: DeviceRegistry) -> None:
    record = round.context.record
    accepted = dict(sorted(round.accepted.items()))
    record.rounds += 1
    record.between = 0
    record.closing = 0
    record.probed = {}
    note_losses(round, registry)
    for name in accepted:
        registry.merged(name)
    _add_influence(round)
    losses = {name: loss for name in accepted if (loss := record.devices[name].loss) is not None}
    prices = [assignment.joules for assignment in round.paid_for()]
    entry = RoundStatus(
        round=record.rounds,
        seconds=record.seconds,
        bytes_up=record.bytes_up,
        bytes_down=record.bytes_down,
        joules=record.joules,
        battery_joules=record.battery_joules,
        priced=None if None in prices else sum(filter(None, prices)),
        loss=fmean(losses.values()) if losses else None,
        utility=sum(accepted[name].samples * loss for name, loss in losses.items()),
        values=record.traffic.values,
        accuracy=dict.fromkeys(record.tiers),
        rmse=dict.fromkeys(record.tiers),
        devices=list(accepted),
        tiers=[assignment.task.tier for assignment in accepted.values()],
    )
    record.add_entry(entry, round.context.job.limits.history)
    round.context.state.changed_rounds.add(record.rounds)


def _add_influence(round: Round) -> None:
    """Add up how far each tier has moved the model, and follow how long its tasks take."""
    for name, influence in round.aggregator.influence().items():
        tier = round.context.record.tiers[name]
        durations = [
            assignment.seconds
            for assignment in round.accepted.values()
            if assignment.task.tier == name or not assignment.reader.is_one_device
        ]
        slowest = max(durations, default=0.0)
        tier.influence += influence
        tier.seconds = (slowest + (tier.seconds or slowest)) / 2
