"""What keeps an agent within the memory that export has estimated."""

import weakref

from support.projects import fleet
from support.virtual import Rig
from tierfed.util.onnx_session import Session


def test_no_pass_of_a_mixed_fleet_keeps_a_gradient_while_it_makes_the_next(project, tmp_path, monkeypatch):
    gradients = []
    beside_another = []
    run = Session.run

    def note_and_run(session, inputs):
        beside_another.append(any(earlier() is not None for earlier in gradients))
        outputs = run(session, inputs)
        if "weights" in inputs:
            gradients.extend(weakref.ref(output) for output in outputs if output.shape == inputs["weights"].shape)
        return outputs

    monkeypatch.setattr(Session, "run", note_and_run)
    mixed = fleet("board='pi4',count=2,tier='large'", "board='pi4',count=2,tier='small'")
    rig = Rig(project, tmp_path, mixed, "rounds=4")
    rig.finish()
    assert ("large", "small") in {(task.tier, task.guess) for task in rig.messages("task")}
    assert gradients and not any(beside_another)
