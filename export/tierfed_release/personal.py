"""A device's personal model, as a run of one tier that can be released like any other."""

from dataclasses import replace
from pathlib import Path

import onnx
from msgspec import structs

from tierfed.bundle import Bundle
from tierfed.catalog import Catalog
from tierfed.errors import UsageError
from tierfed_broker.models.folders import DEVICES, MODELS
from tierfed_broker.state.gateway_state import GatewayState, TierModel


def of_device(bundle: Bundle, state: GatewayState, run: Path, device: Path | str | None) -> tuple[Bundle, GatewayState]:
    """Return the bundle and state of a run whose only model is one device's own.

    `device` is an agent's state folder, or an id in an emulator's run.
    """
    record = state.record
    if not record.personal:
        raise UsageError(f"the models of {run} are not personal; leave out --device")
    if device is None:
        raise UsageError(
            "each device keeps its own model; pass --device with a copy of its --state, or its id in an emulator's run"
        )
    is_emulated = str(device) in record.devices and (run / DEVICES).is_dir()
    device_folder = run / DEVICES / device if is_emulated else Path(device)
    folder = device_folder / MODELS
    catalog = Catalog.load(folder)
    if not (catalog and catalog.group in bundle.card.models and catalog.run == record.run):
        raise UsageError(f"{device} holds no personal model of this run; `tierfed status {run}` shows who has one")
    assert catalog.group
    (file,) = catalog.files
    constants = {tensor.name: tensor for tensor in onnx.load_from_string(file.read(folder)).graph.initializer}
    weights = onnx.numpy_helper.to_array(constants["weights"])
    norm = onnx.numpy_helper.to_array(constants["norm"]) if "norm" in constants else None
    tier = structs.replace(record.tiers[file.tier], version=file.round, score=file.score)
    own = replace(
        state, record=structs.replace(record, tiers={file.tier: tier}), usable={file.tier: TierModel(weights, norm)}
    )
    return bundle.for_group(catalog.group), own
