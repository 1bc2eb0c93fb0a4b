"""The orders that change only the record. A coordinator takes them as events, and a stopped gateway needs none."""

from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.util.names import suggest
from tierfed_broker.orders import Exclude, Include, Pause, Resume
from tierfed_broker.state.records import DeviceRecord, RunRecord

RecordOrder = Pause | Resume | Exclude | Include
MOST_SUGGESTIONS = 50


def apply_order(order: RecordOrder, record: RunRecord, job: Job, has_open_round: bool = False) -> str:
    """Change the record, and say what was done. An order that cannot be carried out changes nothing."""
    match order:
        case Pause():
            if record.has_ended:
                raise UsageError("the job has ended, so there is nothing to pause")
            record.paused = True
            return "Pausing once the open round has closed" if has_open_round else "Paused"
        case Resume():
            record.paused = False
            return "Resumed"
        case Exclude():
            device = _known(order.device, record)
            device.excluded = True
            device.trusted = False
            device.reason = "excluded by an order"
            device.reason_round = record.rounds + 1
            return f"{order.device} is excluded"
        case Include():
            device = _known(order.device, record)
            if order.device in job.round.exclude:
                raise UsageError(f"{order.device} is in the job's round.exclude; change that key")
            return _include(order.device, device)


def _include(name: str, device: DeviceRecord) -> str:
    if device.excluded or device.quarantine:
        device.reason = None
        device.reason_round = None
    elif device.suspicion_effect:
        device.trusted = True
        return f"{name} counts in full, although {device.suspect}"
    device.excluded = False
    device.strikes = 0
    device.quarantine = None
    device.quarantine_ends = None
    device.agreement = 0.0
    return f"{name} may train"


def _known(name: str, record: RunRecord) -> DeviceRecord:
    if name in record.devices:
        return record.devices[name]
    hint = f"; {suggest(name, list(record.devices)[:MOST_SUGGESTIONS])}" if record.devices else ""
    raise UsageError(f"the gateway knows no device {name[:80]!r}{hint}")
