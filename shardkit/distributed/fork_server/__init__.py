"""Starts processes by forking them from one process that has done the imports.

    client ──socket──► supervisor ──► multiprocessing's fork server ──fork──► children

The supervisor is a new interpreter that owns the fork server. `multiprocessing` has one fork
server per process, and its children run the parent's `__main__` again, so the client's own
interpreter cannot be used. The supervisor reports each child's exit code, and kills the children
when the client disconnects. Each child has a pipe to the client, for messages and its result.
"""
