"""Just enough of Chromium's DevTools protocol to load a page, over a pipe, with the network off."""

import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

# On Ubuntu, "chromium" is a snap, which cannot read temporary folders.
NAMES = ("google-chrome", "chromium", "chromium-browser")
_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
_PATIENCE = 120


def find():
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)


class Tab:
    def __init__(self, process):
        self._process, self._unread, self._events, self._sent, self._session = process, b"", [], 0, {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._sent += 1
        message = {"id": self._sent, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != self._sent:
            self._events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def load(self, path, width=1200):
        """Gives what else the page asked for, and what the console showed."""
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False
        )
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._receive())
        self.evaluate("new Promise(requestAnimationFrame)")
        urls = [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]
        console = self._seen("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")
        return [url for url in urls if url != path.as_uri() and not url.startswith("data:")], console

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def _seen(self, *methods):
        return [event["params"] for event in self._events if event.get("method") in methods]

    def _receive(self):
        while b"\0" not in self._unread:
            ready, _, _ = select.select([self._process.stdout], [], [], _PATIENCE)
            chunk = os.read(self._process.stdout.fileno(), 2**20) if ready else b""
            assert chunk, "Chromium has stopped answering."
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)


@contextmanager
def opened(program, profile):
    flags = [*_FLAGS, f"--user-data-dir={profile}"]
    if os.geteuid() == 0:  # Its sandbox refuses to start as root.
        flags.append("--no-sandbox")
    # Chromium reads descriptor 3 and writes to 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", program, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
