"""Runs a function in a network namespace that has only loopback, so it can reach no other host."""

import fcntl
import os
import pickle
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SIOCGIFFLAGS = 0x8913
SIOCSIFFLAGS = 0x8914
IFF_UP = 1
IFREQ = struct.Struct("16sH22x")


def _get_unshare_command():
    """Try without a user namespace first: root needs none, and the machine may forbid them."""
    for command in (["unshare", "--net"], ["unshare", "--net", "--map-root-user"]):
        try:
            result = subprocess.run([*command, "true"], capture_output=True, text=True)
        except FileNotFoundError:
            pytest.skip("needs unshare, from util-linux")
        if result.returncode == 0:
            return command
    pytest.skip(f"cannot make a network namespace: {result.stderr.strip()}")


def run_isolated(environment, function, *args, timeout=400):
    """Call a module-level function in a new process with `environment` and return its result."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps((function, args)))
        command = [*_get_unshare_command(), sys.executable, "-m", __name__, file.name]
        subprocess.run(
            command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=timeout
        )
        return pickle.load(file)


def list_active_interfaces():
    names = []
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            _, flags = IFREQ.unpack(fcntl.ioctl(handle, SIOCGIFFLAGS, IFREQ.pack(name.encode(), 0)))
            if flags & IFF_UP:
                names.append(name)
    return names


def _enable_loopback():
    if names := list_active_interfaces():
        sys.exit(f"{names[0]} is up, so this is not a new network namespace.")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, IFREQ.pack(b"lo", IFF_UP))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


if __name__ == "__main__":
    _enable_loopback()
    path = Path(sys.argv[1])
    function, args = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps(function(*args)))
