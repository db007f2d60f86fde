"""The `shardkit` entry point. It tries the daemon before it imports the command line."""

import sys

from shardkit.errors import ShardkitError

_FORWARDED_COMMANDS = ("convert", "estimate", "generate", "run")


def main() -> None:
    if len(sys.argv) > 1 and sys.argv[1] in _FORWARDED_COMMANDS:
        from shardkit.serving.daemon.forwarding import forward_command

        try:
            forward_command("shardkit.cli.app:main")
        except (ShardkitError, OSError) as error:
            sys.exit(f"shardkit: {error}")

    from shardkit.cli import app

    app.main()


if __name__ == "__main__":
    main()
