"""A command group whose help lists each command's whole summary."""

from typing import Any

from typer.core import TyperGroup


class CommandGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Typer truncates a summary to one line, but wraps an explicit `short_help`."""
        for command in self.commands.values():
            command.short_help = " ".join((command.help or "").partition("\n\n")[0].split())
        super().format_commands(ctx, formatter)
