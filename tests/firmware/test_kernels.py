"""Both sets of kernels against torch, on layers of random shapes, and the ways to train in less memory."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from support.probe import replay
from support.scripted_board import ScriptedBoard, only
from support.tables import BATCH, CLASSES, Tabulated, compare, head, tabulated
from tierfed.digests import digest
from tierfed.protocol.messages import Report
from tierfed.workload import fitted, full_plan


def random_block(draw, channels, shape):
    """A convolution, a norm, an activation and a pool, which leave at least two values in a plane."""
    kinds = {1: (nn.Conv1d, nn.BatchNorm1d, nn.MaxPool1d, nn.AvgPool1d)}
    kinds[2] = (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d)
    convolution, batch_norm, max_pool, mean_pool = kinds[len(shape)]

    def each_axis(*choices):
        return tuple(draw.choice(choices) for _ in shape)

    while True:
        groups = draw.choice([1, 1, 1, *(count for count in (2, 3, channels) if channels % count == 0)])
        outputs = groups * draw.choice([1, 2, 3, 4, 5, 6, 11] if groups < 4 else [1, 2])
        window = each_axis(1, 2, 3, 3, 4, 5, 9), each_axis(1, 1, 1, 2, 3), each_axis(0, 1, 2, 4), each_axis(1, 1, 1, 2)
        block = nn.Sequential(
            convolution(channels, outputs, *window, groups=groups, bias=draw.random() < 0.7),
            draw.choice([nn.Identity(), batch_norm(outputs), nn.GroupNorm(1, outputs)]),
            draw.choice([nn.Identity(), nn.ReLU(), nn.LeakyReLU(0.2), nn.ReLU6(), nn.Tanh()]),
            draw.choice([nn.Identity(), max_pool(2), max_pool(each_axis(1, 2, 3)), max_pool(3, 2, 1), mean_pool(2)]),
        )
        try:
            made = block(torch.zeros(2, channels, *shape)).shape
        except (RuntimeError, ValueError):  # The filter or the pool is larger than its input.
            continue
        if made[2:].numel() > 1:
            return block, made[1], made[2:]


@pytest.mark.parametrize("seed", range(40))
def test_layers_of_random_shapes_match_torch(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    input = (draw.randint(1, 7), *draw.choice([[draw.randint(8, 70)], [draw.randint(3, 12), draw.randint(4, 17)]]))
    first, channels, shape = random_block(draw, input[0], input[1:])
    second, channels, shape = random_block(draw, channels, shape)
    parts = tabulated([first, second, *head(channels * shape.numel())], 0.5, input=input)
    compare(*parts, torch.randn(BATCH, *input), torch.tensor([0, 1, 3, 3, 0]), tolerance=1e-4)


def dense():
    return (37,), [nn.Linear(37, 18), nn.ReLU(), nn.Linear(18, 23), nn.Tanh(), *head(23)]


def image():
    block = nn.Conv2d(2, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.ReLU(), nn.MaxPool2d(2)
    return (2, 8, 8), [*block, nn.ConvTranspose2d(6, 2, 2), nn.ReLU(), *head(50)]


def model_and_samples(make, samples, *further, **keys):
    torch.manual_seed(0)
    shape, layers = make()
    module = nn.Sequential(*further, *layers)
    return (
        module,
        Tabulated([module], input=shape, **keys),
        torch.randn(samples, *shape),
        torch.arange(samples) % CLASSES,
    )


def steps_of_torch(module, x, y, momentum, proximal, clip):
    start = nn.utils.parameters_to_vector(module.parameters()).detach().clone()
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum, weight_decay=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        moved = nn.utils.parameters_to_vector(module.parameters()) - start
        (nn.functional.cross_entropy(module(x), y) + proximal / 2 * moved.square().sum()).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(module.parameters(), clip) > clip
        optimizer.step()
    return nn.utils.parameters_to_vector(module.parameters()).detach() - start


@pytest.mark.parametrize("batch", [2, 7, 21])
def test_dense_layers_are_clipped_as_torch_does_with_no_room_for_their_gradient(batch):
    module, model, x, y = model_and_samples(dense, batch)
    arena = model.tier.arena(batch, accumulates=False)
    board = ScriptedBoard(x.numpy(), y.numpy(), arena)
    update = model.update(board, batch=batch, lr=0.1, decay=0.01, epochs=3, clip=0.1)
    np.testing.assert_allclose(update, steps_of_torch(module, x, y, 0, 0, 0.1), atol=1e-6)


@pytest.mark.parametrize(("momentum", "proximal", "clip"), [(0, 0, 0), (0, 0, 0.1), (0.9, 0.3, 0.1)])
@pytest.mark.parametrize("make", [dense, image])
def test_samples_that_go_one_at_a_time_step_as_torch_does_in_exactly_their_arena(make, momentum, proximal, clip):
    module, model, x, y = model_and_samples(make, 30)
    asked = {
        "batch": 30,
        "lr": 0.1,
        "decay": 0.01,
        "epochs": 3,
        "momentum": momentum,
        "proximal": proximal,
        "clip": clip,
    }
    copies = np.count_nonzero([momentum, proximal])
    arena = model.tier.arena(30, copies)
    assert arena < model.tier.arena(30, copies, accumulates=False)
    update = model.update(ScriptedBoard(x.numpy(), y.numpy(), arena), **asked)
    np.testing.assert_allclose(update, steps_of_torch(module, x, y, momentum, proximal, clip), atol=1e-6)

    board = ScriptedBoard(x.numpy(), y.numpy(), arena - 4)
    (decline,) = only(board.send(board.task(model, "train", **asked)), "decline")
    assert decline.reason == "the task does not fit its arena"


@pytest.mark.parametrize("kind", ["train", "poll", "evaluate"])
def test_parts_of_any_size_give_what_whole_batches_do_with_the_same_random_draws(kind):
    _, model, x, y = model_and_samples(image, 43, nn.Dropout(0.2), noise=0.1, crop=1, flip=True)
    least = model.tier.arena(16)
    found = []
    for arena in (200_000, least, least + 2 * model.tier.table.each):
        board = ScriptedBoard(x.numpy(), y.numpy(), arena)
        result, sections = board.work(model, kind, batch=16, lr=0.1, epochs=2, clip=0.5, holdout=0.2)
        found.append((result, sections))
        said = replay(board.script, x, y, arena, 0)
        assert digest(b"".join(packet.payload[12:] for packet in said if packet.kind == "chunk")) == result.upload
    (whole, wanted), *others = found
    for result, sections in others:
        assert (result.steps, result.loss) == pytest.approx((whole.steps, whole.loss), abs=1e-3)
        assert sections.get("tally") == wanted.get("tally")
        if kind == "train":
            np.testing.assert_allclose(*(model.decoded(each) for each in (sections, wanted)), atol=1e-6)


def test_a_small_image_model_trains_in_30_kb_only_on_firmware_that_accumulates(project):
    first = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    model = Tabulated([*first, *second, nn.Flatten(), nn.Linear(64, 10)], input=(1, 8, 8), outputs=10)
    board = ScriptedBoard(np.random.default_rng(0).standard_normal((16, 1, 8, 8)), np.arange(16) % 10, 29_000)
    (report,) = only(board.greet("run"), "report")
    older = Report(can=report.can.replace(",accumulate", ""), memory=report.memory, samples=report.samples)
    job = project.bundle("train.batch=8", "train.momentum=0").job
    plan = full_plan(model.tier, [model.tier], job)
    assert (fitted(plan, report, job).batch, fitted(plan, older, job).batch) == (8, 2)
    assert board.work(model, "train", lr=0.1, clip=1)[0].steps == 2
