"""A command in a pseudo-terminal, where control keys act as they do for a user."""

import os
import select
import signal
import subprocess
import time
from contextlib import contextmanager

TIMEOUT_SECONDS = 120


class Terminal:
    def __init__(self, process, descriptor):
        self.process = process
        self._descriptor = descriptor
        self._unread_output = b""

    def write(self, text):
        os.write(self._descriptor, text.encode())

    def read_until(self, text):
        """Consume the output up to the end of the next occurrence of `text`."""
        expected = text.replace("\n", "\r\n").encode()
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while expected not in self._unread_output:
            assert time.monotonic() < deadline, f"{text!r} is not in {self._unread_output[:999]!r}"
            if select.select([self._descriptor], [], [], 1)[0]:
                self._unread_output += os.read(self._descriptor, 4096)
        self._unread_output = self._unread_output.partition(expected)[2]


@contextmanager
def start_in_terminal(command):
    controller, device = os.openpty()

    def attach_terminal():
        os.login_tty(device)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.

    with subprocess.Popen(command, preexec_fn=attach_terminal) as process:
        try:
            yield Terminal(process, controller)
        finally:
            process.kill()
            os.close(device)
            os.close(controller)
