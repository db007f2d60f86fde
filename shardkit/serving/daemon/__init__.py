"""The daemon: a fork server that stays alive, so that later commands skip their imports.

A client sends one request, `(action, settings)`, and receives the daemon's status as a dict. Both
use built-in types only, so that a client can reject or stop a daemon of another version. After an
accepted "run" request, the connection follows the fork server's protocol.
"""
