"""From a job to a bundle: build each tier, find how the tiers nest, then write and check their graphs."""

from collections.abc import Callable

import msgspec

import tierfed.data
from tierfed.bundle import Bundle
from tierfed.card import MAIN, Card, Model
from tierfed.errors import UsageError
from tierfed.job import Job
from tierfed.job.given import Given
from tierfed.job.tables.privacy import NO_STATISTICS
from tierfed.schema import Schema
from tierfed.scoring.metric import check_metric
from tierfed_export.methods.device_groups import join_groups
from tierfed_export.model import user_code
from tierfed_export.model.checkpoint import load_checkpoint
from tierfed_export.model.dry_run import layers_in_order
from tierfed_export.model.functional import Network
from tierfed_export.model.given import remember
from tierfed_export.model.instantiate import seeded, settle_tiers
from tierfed_export.model.passes import find_head, head_tensors
from tierfed_export.networks import build_networks
from tierfed_export.pretrained.scaling import schema_as_trained
from tierfed_export.pretrained.starting import Start, start_tiers
from tierfed_export.progress import Step
from tierfed_export.slicing.index_groups import Groups
from tierfed_export.slicing.tensor_roles import describe_tensors
from tierfed_export.tier_writing import TierWriter
from tierfed_export.verify.codes import check_codes
from tierfed_export.verify.graphs import probe_weights
from tierfed_export.verify.loss import check_loss


def export(job: Job, *, schema: Schema | None = None, progress: Callable[[str], None] | None = None) -> Bundle:
    """Make the job's bundle. `schema` is read from the job and its data, unless it is given."""
    report = progress or (lambda _: None)
    user_code.warn_once.cache_clear()
    main = _export_model(job, schema or tierfed.data.infer_schema(job), report, in_groups=bool(job.groups))
    groups = {}
    for name in job.groups:
        try:
            group_job = main.job.for_group(name)
            groups[name] = _export_model(group_job, tierfed.data.infer_schema(group_job), report, in_groups=True)
        except UsageError as error:
            raise UsageError(f"group {name!r}: {error}") from error
    return join_groups(main, groups) if groups else main


def _export_model(job: Job, schema: Schema, report: Callable[[str], None], in_groups: bool) -> Bundle:
    """Make the bundle of one model: the job's own, or that of one device group.

    The models of a job with groups share layers, so each keeps the order of its units.
    """
    check_metric(job.metric, schema)
    with seeded(job.seed), user_code.load(job, schema) as code:
        report(Step(f"Building {job.model.build} at each tier's width"))
        job = settle_tiers(code, job)
        networks, groups = _first_networks(code, job, schema)
        top, widest = next(iter(networks.items()))
        if as_trained := schema_as_trained(code, job, top, widest):
            networks, groups = _first_networks(code, job, as_trained)
            widest = networks[top]
        probe = probe_weights(widest)
        layers = layers_in_order(widest)
        head = None if job.is_personal else find_head(widest, layers, probe)
        whole = Model(
            groups=groups.units[top],
            tensors=describe_tensors(widest, groups, layers),
            layers=layers,
            tiers=(),
            stored_statistics=widest.stored_statistics,
            head=None if head is None else head_tensors(head),
            cut=groups.cut,
        )
        start = Start(job, networks) if in_groups else start_tiers(code, job, networks, groups, whole, report)
        writer = TierWriter(start.job, widest, msgspec.structs.replace(whole, order=start.order), groups, head, probe)
        for name, network in start.networks.items():
            report(Step(f"Writing and checking the graphs of tier {name}"))
            writer.add(name, network, start.own.get(name, {}))
        models = writer.finish(report)
    if isinstance(job.model.build, Given):
        remember(models[MAIN], code.build)
    card = Card(data=widest.schema, models=models)
    return Bundle(start.job, card, {MAIN: writer.first_weights}, writer.blobs, code.files)


def _first_networks(code: user_code.Source, job: Job, schema: Schema) -> tuple[dict[str, Network], Groups]:
    """Build the tiers, and give the widest the job's checkpoint."""
    networks, groups = build_networks(code, job, schema)
    top, widest = next(iter(networks.items()))
    _check_job(job, widest)
    if job.model.checkpoint:
        load_checkpoint(widest, job.locate(job.model.checkpoint), top)
    return networks, groups


def _check_job(job: Job, widest: Network) -> None:
    """Refuse a job whose codes, privacy or loss do not suit its model."""
    check_codes(widest.objective, job)
    if job.privacy.epsilon and widest.norm_channels and not job.is_personal:
        raise UsageError(NO_STATISTICS)
    if job.model.loss:
        check_loss(widest.objective, job.model.loss)
