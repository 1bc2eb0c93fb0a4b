"""The client for Linux devices. It trains in onnxruntime, with no torch."""

from typing import TYPE_CHECKING

from tierfed.util.lazy import exports

if TYPE_CHECKING:
    from tierfed_agent.cli.doctor import doctor
    from tierfed_agent.cli.profile import profile
    from tierfed_agent.data.sample_store import SampleStore
    from tierfed_agent.device import Device
    from tierfed_agent.hardware.interface import Hardware, Readings
    from tierfed_agent.hardware.linux import LinuxHardware
    from tierfed_agent.inference.prediction import Prediction
    from tierfed_agent.inference.predictor import Predictor
    from tierfed_agent.inference.uncertainty import Unsure

__all__ = [
    "Device",
    "Hardware",
    "LinuxHardware",
    "Prediction",
    "Predictor",
    "Readings",
    "SampleStore",
    "Unsure",
    "doctor",
    "profile",
]
__getattr__ = exports(
    __name__,
    {
        "Device": "device",
        "Hardware": "hardware.interface",
        "Readings": "hardware.interface",
        "LinuxHardware": "hardware.linux",
        "Prediction": "inference.prediction",
        "Predictor": "inference.predictor",
        "SampleStore": "data.sample_store",
        "Unsure": "inference.uncertainty",
        "doctor": "cli.doctor",
        "profile": "cli.profile",
    },
    "agent",
)
