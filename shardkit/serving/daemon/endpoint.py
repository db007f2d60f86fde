"""The daemon's Unix socket. Messages are pickles, so each end checks the other's user id."""

import os
import socket
import stat
import struct
from multiprocessing.connection import Connection

from shardkit.errors import ShardkitError, wrap_errors

_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid


def get_socket_path() -> str:
    """The socket's directory is local to this machine, unlike a home directory on a cluster."""
    parent = os.environ.get("XDG_RUNTIME_DIR") or "/tmp"
    return os.path.join(os.path.abspath(parent), f"shardkit-{os.geteuid()}", "daemon.sock")


def create_socket_directory() -> str:
    """Create the socket's directory if necessary, check that it is private, and return it."""
    directory = os.path.dirname(get_socket_path())
    with wrap_errors("Cannot create the daemon's directory", OSError):
        os.makedirs(directory, mode=0o700, exist_ok=True)
    status = os.lstat(directory)
    if (status.st_uid, status.st_mode & ~stat.S_ISGID) != (os.geteuid(), stat.S_IFDIR | 0o700):
        raise ShardkitError(
            f"{directory} has owner {status.st_uid} and mode {stat.filemode(status.st_mode)}, "
            f"expected {os.geteuid()} and drwx------. Remove it, or set XDG_RUNTIME_DIR to a "
            "private directory."
        )
    return directory


def create_listener(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    os.chmod(path, 0o600)
    listener.listen()
    return listener


def accept_connection(listener: socket.socket) -> Connection | None:
    """Return the next connection, or None if it comes from another user."""
    with listener.accept()[0] as peer:
        return Connection(peer.detach()) if _get_peer_uid(peer) == os.geteuid() else None


def connect_to_socket() -> Connection | None:
    """Return a connection to the daemon, or None if no daemon is listening."""
    path = get_socket_path()
    if not os.path.exists(path):
        return None
    with socket.socket(socket.AF_UNIX) as peer:
        with wrap_errors(f"Cannot connect to {path}", OSError):
            try:
                peer.connect(path)
            except (FileNotFoundError, ConnectionRefusedError):
                return None
        if (peer_uid := _get_peer_uid(peer)) != os.geteuid():
            raise ShardkitError(
                f"{path} is served by user {peer_uid}, expected {os.geteuid()}. "
                "Set XDG_RUNTIME_DIR to a private directory."
            )
        peer.setblocking(True)  # Overrides socket.setdefaulttimeout.
        return Connection(peer.detach())


def _get_peer_uid(peer: socket.socket) -> int:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])
