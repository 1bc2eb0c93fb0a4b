"""Where devices' arithmetic is done: here, in other processes, or on a Dask cluster. The result is the same."""

import os
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor
from contextlib import ExitStack
from functools import cache, partial

from tierfed.card import Tier
from tierfed.errors import RunError, UsageError
from tierfed.heads.sampling import FEWEST_SUMMED
from tierfed.training.batches import count_steps
from tierfed.util.lazy import needs_extra
from tierfed_agent.tasks.worker import Finished, Work, Worker

WORTH_SENDING = 5e7
"""The fewest operations that go to another process. Fewer are done sooner here than it can be told of them."""
WORTH_STARTING = 5e9
"""The other processes take a second to start, so they do not until such tasks have come to this many operations."""
CONNECT_TIMEOUT = 10
IDLE_SECONDS = 60


def cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def least_operations(worker: Worker, work: Work) -> float:
    """Give a lower bound on the operations that a task takes, unless it is stopped."""
    task = work.task
    model = work.model
    if task.has_exchanges or task.kind == "keep":
        return 0
    samples = int(len(worker.data(work.card.data)) * (1 - task.holdout))
    if task.kind == "gradient" or task.features or task.fit:  # A rare class may take most of the places.
        samples = min(samples, FEWEST_SUMMED)
    tier = model.tier(task.tier)
    if task.kind != "train":
        return min(samples, task.samples) * (tier.infer_operations - _front_end_operations(tier))
    steps = count_steps(samples, task.batch, task.epochs, task.steps)
    narrowest = min(
        each.train_operations - _front_end_operations(each) for each in (tier, *map(model.tier, task.nested_tiers))
    )
    return steps * min(task.batch, samples) * narrowest / 2


def _front_end_operations(tier: Tier) -> int:
    return tier.front_end.operations if tier.front_end else 0


class WorkerPool:
    """Runs devices' tasks: small ones in this process and large ones in others, or all on a Dask cluster."""

    def __init__(self, workers: int = 1, dask: str | None = None) -> None:
        self._workers = workers
        self._sends_everything = bool(dask)
        self._large_operations = 0.0
        self._resources = ExitStack()
        self._executor = self._join(dask) if dask else None

    def start(self, worker: Worker, work: Work) -> Callable[[], Finished]:
        """Start the work, and return a function that waits for its outcome."""
        is_sent = self._sends_everything or self._is_worth_sending(least_operations(worker, work))
        if work.task.has_exchanges or not is_sent:  # Paused work cannot leave its process.
            return cache(partial(worker.perform, work))
        self._executor = self._executor or self._processes()
        future = self._executor.submit(worker.perform, work)

        def outcome() -> Finished:
            try:
                return future.result()
            except (BrokenExecutor, CancelledError, OSError) as error:
                raise RunError(f"a worker process was lost ({error}); run the same command to resume") from error

        return outcome

    def close(self) -> None:
        self._resources.close()

    def _is_worth_sending(self, operations: float) -> bool:
        """Tell whether a task goes to another process, and count it toward their start."""
        if self._workers == 1 or operations < WORTH_SENDING:
            return False
        self._large_operations += operations
        return self._large_operations >= WORTH_STARTING

    def _processes(self) -> Executor:
        import loky  # Unlike multiprocessing, it does not run the user's script again in each process.

        executor = loky.ProcessPoolExecutor(self._workers, timeout=IDLE_SECONDS, env={"OPENBLAS_NUM_THREADS": "1"})
        self._resources.callback(executor.shutdown, kill_workers=True)
        pool: Executor = executor
        return pool

    def _join(self, address: str) -> Executor:
        with needs_extra("dask"):
            from distributed import Client

        try:
            client = self._resources.enter_context(Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False))
            client.wait_for_workers(1, timeout=CONNECT_TIMEOUT)
            client.run(_load)
        except (OSError, ValueError, ImportError) as error:
            self.close()
            raise UsageError(
                f"cannot use the Dask cluster at {address} ({error}). It needs a scheduler there, and workers "
                "with this version of tierfed[agent,broker]"
            ) from error
        executor: Executor = client.get_executor(pure=False)
        return executor


def _load() -> None:
    """Do nothing. Running this on a worker proves that it can import the emulator."""
