import socket
import tempfile
from pathlib import Path

import pytest

from tests.support.extract import run_command
from yb_extract.demo import postgres
from yb_extract.errors import YbxError


def test_the_demo_ends_on_the_target_and_cleans_up():
    # Not under pytest's folder, which is private: as root, the server runs as another user.
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        shown = run_command("demo", env={"TMPDIR": scratch, "COLUMNS": "200"}).stdout
        assert list(Path(scratch).iterdir()) == []

    assert "PostgreSQL stands in for YugabyteDB" in shown
    assert "added currency" in shown
    assert "ABENDED" in shown
    assert "3 tables are equal" in shown
    assert "REP1: source and target are equal." in shown
    assert "The application may start on the target." in shown
    assert "orders there, up to number" in shown.splitlines()[-1]


def test_a_port_is_given_once_and_is_none_that_an_outgoing_connection_could_get(monkeypatch):
    with socket.socket() as outgoing:
        outgoing.bind(("127.0.0.1", 0))
        assert outgoing.getsockname()[1] not in postgres._PORTS
    port = postgres.free_port()
    monkeypatch.setattr(postgres, "_PORTS", range(port, port + 1))
    with pytest.raises(YbxError, match="no port"):
        postgres.free_port()
    socket.create_server(("127.0.0.1", port)).close()
