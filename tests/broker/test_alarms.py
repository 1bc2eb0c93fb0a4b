from math import inf
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from tierfed_broker.rounds.alarms import Alarms


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from([None, 1.0, 2.0, 3.0, inf]), st.booleans())))
def test_the_first_alarm_is_the_least_of_the_open_tasks(changes):
    tasks = {}
    alarms = Alarms(tasks)
    for device, at, asked in [*changes, ("e", None, True)]:
        before = tasks.pop(device).wake_at if device in tasks else inf
        if at is not None:
            tasks[device] = SimpleNamespace(wake_at=at)
            if at < before:
                alarms.watch(device)
        if asked:
            assert alarms.first() == min((task.wake_at for task in tasks.values()), default=inf)
