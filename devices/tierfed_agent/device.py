"""A Linux device, put together from its parts."""

import time
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property, lru_cache, partial
from pathlib import Path

from numpy.typing import ArrayLike

from tierfed.boards import Board, find_board
from tierfed.errors import UsageError
from tierfed.link.client import KEEPALIVE
from tierfed.protocol.messages import PROTOCOL, WITHOUT_PASSES
from tierfed.util.onnx_session import CPU, Session, check_providers, release_memory
from tierfed_agent.client.consent import Consent
from tierfed_agent.client.duty_cycle import DutyCycle
from tierfed_agent.client.machine import Agent
from tierfed_agent.data.local import LocalData
from tierfed_agent.data.recorded import Time
from tierfed_agent.data.sample_store import CAPACITY, SampleStore
from tierfed_agent.hardware.interface import Hardware
from tierfed_agent.hardware.linux import LinuxHardware
from tierfed_agent.identity import identify
from tierfed_agent.inference.available import runnable_formats
from tierfed_agent.inference.prediction import Prediction
from tierfed_agent.inference.predictor import Predictor
from tierfed_agent.inference.uncertainty import Unsure
from tierfed_agent.mqtt_driver import AgentDriver
from tierfed_agent.storage.database import AgentStore
from tierfed_agent.storage.feature_files import FeatureFolder
from tierfed_agent.task_table import assemble
from tierfed_agent.tasks.train import Trainer, sgd
from tierfed_agent.tasks.worker import Worker


class Device:
    """A Linux device in a fleet: what `tierfed agent` runs."""

    def __init__(
        self,
        mqtt: str | None,
        id: str | None,
        state: Path | str,
        data: Path | str | None = None,
        *,
        credentials: Path | str | None = None,
        tier: str | None = None,
        hardware: Hardware | None = None,
        profile: Board | Path | str | None = None,
        threads: int = 1,
        providers: Sequence[str] = CPU,
        capacity: int = CAPACITY,
        site: str = "",
        keepalive: int = KEEPALIVE,
        trainer: Trainer = sgd,
        require: str | None = None,
        allow: str | None = None,
        awake: float | None = None,
        period: float | None = None,
        longest_sleep: float | None = None,
    ) -> None:
        """Make a device that trains on the file or folder `data`, and the newest `capacity` samples from `record`.

        A `profile`, as a board's name or a file, lets the gateway plan the first task and price work in joules.
        `credentials` is a file from `tierfed enroll`, which supplies the URL and the id if they are None.

        The device declines a job with less protection than it has had, or than `require` states, such as "masking"
        or "epsilon=8". `allow` states the weaker protection that it may accept after all, such as "none".

        A device that sleeps stays connected for at most `awake` seconds, wakes at most once in `period` seconds, and
        at least once in `longest_sleep` seconds, which is a day by default.
        """
        self.id, server = identify(mqtt, id, credentials)
        if data is not None and not Path(data).exists():
            raise UsageError(f"the data {data} does not exist; name a data file, or a folder of them")
        check_providers(providers)
        self._consent = Consent.stated(require, allow)
        self._duty_cycle = DutyCycle.stated(awake, period, longest_sleep)
        self._driver = AgentDriver(self.id, server, server.topics(site), keepalive, folder=Path(state))
        self._publish_rate = server.options.bytes_per_second
        self._folder = Path(state)
        self._tier = tier
        self._profile = find_board(str(profile)) if isinstance(profile, Path | str) else profile
        self._hardware = hardware or LinuxHardware()
        self._samples = SampleStore(state, capacity)
        # A task uses a training graph and a norm graph, and loaded graphs are most of an agent's memory.
        sessions = lru_cache(maxsize=2)(partial(Session, threads=threads, providers=providers))
        local_data = LocalData(None if data is None else Path(data), self._samples)
        self._worker = Worker(local_data, sessions, trainer, assemble=assemble, release_memory=release_memory)
        # Gradient rounds would pass over a trainer of the user's own, and a solved head would replace its work.
        self._protocol = PROTOCOL if trainer is sgd else WITHOUT_PASSES

    @cached_property
    def _predictor(self) -> Predictor:
        """This loads a model, which a device that only trains has no need of."""
        return Predictor(self._folder)

    def record(self, x: ArrayLike, y: ArrayLike | None = None, *, time: Time | None = None) -> int:
        """Add one sample, from any thread, and return its id. It counts from the first task after it has a label."""
        return self._samples.record(x, y, time=time)

    def label(self, id: int, y: ArrayLike | None) -> None:
        """Give a sample its label, or another one. With None, it has none again."""
        self._samples.label(id, y)

    def label_span(self, start: Time, end: Time, y: ArrayLike | None) -> int:
        """Give that label to every sample whose time is from `start` to `end`, both included. Return their number."""
        return self._samples.label_span(start, end, y)

    def allow_class(self, label: str | int) -> None:
        """Take samples of a class that the job does not have yet. They wait, unlabelled, for a switch that adds it."""
        self._samples.allow_class(label)

    def predict(self, x: ArrayLike | str) -> Prediction | list[Prediction] | None:
        """Predict as `Predictor` does, with the newest model that the device has. Return None until it has one."""
        return self._predictor.predict(x) if self._predictor.model else None

    def least_sure(self, count: int = 10) -> list[Unsure]:
        """Return the unlabelled samples that the device's model is least sure of, the least sure first."""
        return Predictor(self._folder).least_sure(self._samples, count)

    def sleep(self, seconds: float) -> None:
        """Tell the gateway to leave this device alone for so long, as before a suspend. Any task is given up."""
        if not 0 < seconds <= 1e9:
            raise UsageError(f"a device cannot sleep for {seconds} seconds")
        self._driver.sleep(seconds)

    def run(self, exit_when_done: bool = False) -> None:
        """Take part until `stop` is called. It waits for a server that is not there, and stays if its data is wrong."""
        seconds = self._run_agent(exit_when_done)
        while seconds is not None and self._driver.wait(seconds):
            seconds = self._run_agent(exit_when_done)

    def wake_once(self, exit_when_done: bool = False) -> float | None:
        """Take part for one wake-up, and return the seconds until the next, or None if the device was stopped.

        All that the device needs is then on its disk, so the caller may set a timer and switch the power off.
        """
        if not self._duty_cycle:
            raise UsageError("a single wake-up needs the device's limits; give it both awake and period")
        return self._run_agent(exit_when_done)

    def _run_agent(self, exit_when_done: bool) -> float | None:
        """Run an agent on what the state folder holds. If it falls asleep, return for how many seconds."""
        with closing(AgentStore(self._folder)) as store:
            agent = Agent(
                self.id,
                self._hardware,
                self._worker.data,
                store.load(),
                tier=self._tier,
                formats=runnable_formats(),
                held=store.models_held(),
                profile=self._profile,
                cache=store.cache,
                held_schema=store.models_schema(),
                consent=self._consent,
                protocol=self._protocol,
                features=FeatureFolder(self._folder),
                duty_cycle=self._duty_cycle,
                wall_clock=time.time,
                publish_rate=self._publish_rate,
            )
            seconds = self._driver.run(agent, self._worker, store, exit_when_done)
            if seconds is not None:
                store.cache.flush()
            return seconds

    def stop(self) -> None:
        """Make `run` return, from any thread."""
        self._driver.stop()
