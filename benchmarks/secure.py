"""Secure aggregation: key traffic with 20 devices, and what it costs activity recognition in accuracy and bytes."""

from statistics import fmean

from datasets import DATA
from runs import files, heading, options, row, run

SECURE = "privacy.secure_aggregation=true"
MIXES = ((7, 7, 6), (20, 0, 0), (18, 1, 1))
TIERS = ("large", "medium", "small")


def main() -> None:
    out = options(__doc__, "secure").parse_args().out
    data = files(DATA / "har")
    heading("Large, medium and small devices", "Key bytes for a device in a round: mean", "Most")
    for mix in MIXES:
        entries = (
            f"{{board='pi4',tier='{tier}',count={count}}}" for tier, count in zip(TIERS, mix, strict=True) if count
        )
        keys = [f"fleet=[{','.join(entries)}]", "data.split=iid", "round.devices=20", "rounds=1", "slicing.finish=0"]
        status = run("activity/job.toml", [*data, SECURE, *keys, "model.build=tierfed_export.zoo:mlp"], out / str(mix))
        sizes = [device.key_bytes for device in status.devices.values()]
        row(", ".join(map(str, mix)), f"{fmean(sizes):,.0f}", f"{max(sizes):,}")
    heading("Density", "Accuracy by tier, %", "MB up", "MB down", "Keys, MB")
    for density in (1, 0.25, 0.05):
        status = run("activity/job.toml", [*data, SECURE, f"compress.density={density}"], out / str(density))
        sizes = (f"{size / 1e6:.1f}" for size in (status.bytes_up, status.bytes_down, status.traffic.keys))
        row(density, " / ".join(f"{100 * status.accuracy[tier]:.1f}" for tier in TIERS), *sizes)


if __name__ == "__main__":
    main()
