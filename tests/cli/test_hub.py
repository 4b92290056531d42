"""What a user sees when the hub has no such model, or does not answer."""

import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.cli.test_backups_command import assert_refused


def run_against_hub(port, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}
    environment |= {"HF_HOME": str(tmp_path.with_name(f"{tmp_path.name}-cache"))}
    arguments = [sys.executable, "-m", "lesion", "backups", "nobody/nothing", "--task", "ioi"]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=300)
    assert len(done.stderr.splitlines()) == 1
    return done.returncode, done.stdout, done.stderr


def test_an_unknown_model(tmp_path, monkeypatch):
    class EmptyHub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        outcome = run_against_hub(hub.server_port, tmp_path, monkeypatch)
        hub.shutdown()
    assert_refused(*outcome, "'nobody/nothing' was not found")


def test_no_network(tmp_path, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert_refused(*run_against_hub(deaf.getsockname()[1], tmp_path, monkeypatch), "cannot be reached")
