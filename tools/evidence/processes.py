"""A job in a process of its own, which may crash or hang without harm to the others."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
_LOG_LINES = 40


class Stopped(Exception):
    """The job ended or ran out of time before it had said what was asked for."""


class Job:
    """Runs a function of `jobs.py`, whose messages are lines of JSON."""

    def __init__(self, function: str, **arguments: Any) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tools.evidence.jobs", function, json.dumps(arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=ROOT,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            start_new_session=True,  # so that its compilers' processes end with it
        )
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.log = ""
        """The end of what it printed, once it is closed."""
        threading.Thread(target=self._listen, daemon=True).start()

    def proceed(self) -> None:
        with contextlib.suppress(OSError):  # It has ended, as `receive` will say.
            os.write(self._process.stdin.fileno(), b"\n")

    def receive(self, deadline: float) -> dict[str, Any]:
        try:
            message = self._messages.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            if os.name == "posix":
                self._process.terminate()  # It prints where it stands.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(1)
            raise Stopped("it ran out of time") from None
        if message is None:
            raise Stopped("its process died")
        if "error" in message:
            raise Stopped(message["error"])
        return message

    def close(self) -> None:
        if self._log.closed:
            return
        with contextlib.suppress(OSError):
            if os.name == "posix":
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver
            self._process.wait(5)
        self._process.stdin.close()
        with self._log:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").splitlines()
        self.log = "\n".join(lines[-_LOG_LINES:])

    def _listen(self) -> None:
        with self._process.stdout as lines:
            for line in lines:
                # A library may print as Python starts, and a killed job may leave half a line.
                with contextlib.suppress(ValueError):
                    if isinstance(message := json.loads(line), dict):
                        self._messages.put(message)
        self._messages.put(None)
