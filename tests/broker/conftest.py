import pytest

from tierfed.protocol.messages import Report
from tierfed_broker.selection.candidate import Demand
from tierfed_broker.selection.eligibility import EligibilityCheck
from tierfed_broker.state.gateway_state import first_state
from tierfed_broker.state.records import DeviceRecord


@pytest.fixture
def judge(project):
    """What the gateway makes of a device with 320 samples, which is ten steps, and these readings."""
    bundle = project.exported
    record = first_state(bundle.job, bundle.card, bundle.weights, "r").record

    def run(name="d", *settings, hour=12, **readings):
        device = DeviceRecord(report=Report(**{"run": "r", "samples": 320} | readings))
        device.estimate.learn(device.report, 3600 * hour)
        job = project.bundle(*settings).job if settings else bundle.job
        return EligibilityCheck(record, Demand("train", job.compress.density), bundle.card, job, 3600 * hour)(
            name, device
        )

    return run
