"""The command summaries in `--help`, and the options that the Python functions must accept."""

import inspect

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import shardkit
from shardkit.cli.app import app


@pytest.mark.parametrize("group_names", [[], ["daemon"]])
def test_every_summary_is_a_complete_sentence(group_names):
    group = get_command(app)
    for name in group_names:
        group = group.commands[name]
    output = CliRunner().invoke(app, [*group_names, "--help"], terminal_width=50).output
    listing = "".join(output.partition("Commands:")[2].split())
    for name, command in group.commands.items():
        summary = command.help.partition("\n\n")[0]
        assert summary[0].isupper() and summary.endswith(".")
        assert "".join([name, *summary.split()]) in listing


@pytest.mark.parametrize("name", ["generate", "chat"])
def test_every_option_is_a_keyword_with_the_same_default(name):
    keywords = inspect.signature(getattr(shardkit, name)).parameters
    for option in get_command(app).commands[name].params:
        if option.name not in ("shards", "as_json"):
            assert option.default == keywords[option.name].default
