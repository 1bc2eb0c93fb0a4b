"""An attempt to flash or enroll a device that fails leaves it the client and the credentials that it had."""

from unittest.mock import patch

import pytest

from support.flashing import card, command, flash, snapshot, unpacked
from support.guarded import valid
from support.pis import Pi
from support.sockets import free_port, wait_for
from tierfed.link.credentials import Credentials
from tierfed_agent import Device
from tierfed_broker import Options
from tierfed_flash.provisioning.watching import Watch

OFTEN = ("round.report_every=0.2", "round.report_slowdown=1")


def installation(pi):
    return snapshot(pi.root / "etc"), snapshot(pi.home / "data"), sorted(pi.home.iterdir())


@pytest.fixture
def working(embedded, project, tmp_path):
    """A Pi that has joined, and the options that flashed it. It has the C client, which builds in a moment."""
    embedded.broker(project.bundle(*OFTEN), options=Options(wait_for=9))
    with Pi(tmp_path / "pi", bits=32) as pi:
        data = ("--data", project.shard(tmp_path, 0), "--bundle", project.folder / "bundle")
        options = (*pi.listen(), "--id=shed", "--enroll", embedded.state, "--sign-in=plain", *data)
        assert flash(*options).stdout.startswith("shed  joined")
        yield pi, options


def reports(embedded):
    return flash("--wait-only", "--id=shed", "--enroll", embedded.state, "--wait=20").stdout


def test_a_pi_goes_back_from_a_mistyped_port_and_from_ctrl_c(working, embedded, project, tmp_path):
    pi, options = working
    before = installation(pi)
    other_data = ("--data", project.shard(tmp_path, 1, samples=50))
    mistake = (*options, *other_data, f"--mqtt=mqtt://127.0.0.1:{free_port()}")

    run = flash(*mistake, "--wait=1")
    assert (run.returncode, "refused" in run.stderr, "Scheduled restart" in run.stderr) == (1, True, False), run.stderr
    assert "gone back to its earlier client" in run.stderr
    assert (installation(pi), valid(embedded, "shed")) == (before, ["shed"])
    assert "with 100 samples" in reports(embedded)

    def interrupt(*_):
        (pi.root / "var/lib/tierfed/agent.db").write_text("in a format that the earlier client cannot read")
        (pi.root / "var/lib/tierfed/samples.db").write_text("recorded meanwhile")
        waiting.side_effect = lambda *_: None
        raise KeyboardInterrupt

    (pi.root / "var/lib/tierfed/agent.db").write_text("its own")
    with patch.object(Watch, "wait_for", side_effect=interrupt) as waiting:
        assert flash(*mistake).returncode == 130
    assert (installation(pi), valid(embedded, "shed")) == (before, ["shed"])
    state = snapshot(pi.root / "var/lib/tierfed")
    assert (state["agent.db"], state["samples.db"]) == (b"its own", b"recorded meanwhile")

    assert "with 50 samples" in flash(*options, *other_data).stdout
    [user] = valid(embedded, "shed")
    assert user != "shed" and not (pi.home / "previous").exists()


def test_a_pi_that_is_not_waited_for_can_be_put_back(working, embedded):
    pi, options = working
    before = installation(pi)
    run = flash(*options, "--wait=0")
    assert "--earlier" in run.stdout and len(valid(embedded, "shed")) == 2
    wait_for((embedded.state / "sign-ins/shed").exists)
    assert flash(*options[:4], "--go-back").returncode == 0
    assert reports(embedded).startswith("shed  joined")
    assert (installation(pi), valid(embedded, "shed")[0]) == (before, "shed")


def test_a_change_over_that_breaks_off_is_undone(working, embedded):
    pi, options = working
    before = installation(pi)
    pi.program("date", 'rm "$0"; echo no space left >&2; exit 1')  # By then, the new settings are in place.
    run = flash(*options)
    assert (run.returncode, "no space left" in run.stderr) == (1, True)
    assert (installation(pi), valid(embedded, "shed")) == (before, ["shed"])
    assert reports(embedded).startswith("shed  joined")


def test_a_new_card_ends_the_old_credentials_only_once_it_is_in_use(embedded, project, tmp_path):
    embedded.broker(project.bundle(*OFTEN), options=Options(wait_for=9))
    old = embedded.enroll("shed").credentials
    data = project.shard(tmp_path, 0)
    device = Device(None, None, tmp_path / "old", data, credentials=old.path)
    running = embedded.run(device)
    assert flash("--card", card(tmp_path / "boot", "trixie"), "--id=shed", "--enroll", embedded.state).returncode == 0
    assert "earlier credentials are valid" in reports(embedded)
    assert "earlier credentials are valid" in command("enroll", "--list", "--state", embedded.state).stdout
    assert old.user in valid(embedded, "shed")

    device.stop()
    running.result(30)
    new = unpacked(tmp_path / "boot", tmp_path / "kit") / "etc/credentials.pem"
    embedded.run(Device(None, None, tmp_path / "new", data, credentials=new))
    assert reports(embedded) == "shed  joined  the gateway has seen it, with 100 samples\n"
    assert valid(embedded, "shed") == [Credentials.read(new).user]


def test_a_board_that_does_not_join_keeps_its_credentials_until_they_are_revoked_by_hand(embedded):
    embedded.serve()
    embedded.enroll("pump", "password")
    options = ("--board=esp32", "--id=pump", "--wifi=shed", "--enroll", embedded.state, "--wait=1")
    run = flash(*options, f"--mqtt=mqtts://127.0.0.1:{free_port()}")
    assert (run.returncode, "the board keeps its settings" in run.stderr, valid(embedded, "pump")) == (2, 1, ["pump"])

    with patch("tierfed_flash.microcontroller.steps", return_value=[]):
        run = flash(*options)
    assert (run.returncode, "earlier credentials are still valid" in run.stderr) == (1, True)
    old, new = valid(embedded, "pump")
    assert old == "pump"
    revoke = ("revoke", "pump", "--earlier", "--state", embedded.state)
    assert (command(*revoke).returncode, valid(embedded, "pump")) == (0, [new])
    assert (command(*revoke).returncode, valid(embedded, "pump")) == (2, [new])


def test_replacing_credentials_that_cannot_all_be_written_leaves_every_file_working(embedded):
    before = {name: embedded.enroll(name).credentials.user for name in ("ada", "bob")}
    (embedded.keys / ".bob.pem.partial").mkdir()
    assert command("enroll", "ada", "bob", "--replace", "--state", embedded.state, "--out", embedded.keys).returncode
    assert valid(embedded, "ada") == [before["ada"], Credentials.read(embedded.keys, "ada").user]
    assert valid(embedded, "bob") == [before["bob"]] == [Credentials.read(embedded.keys, "bob").user]
