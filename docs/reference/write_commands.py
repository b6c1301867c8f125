"""Writes the command reference from the commands' own help. `make commands` runs it."""

import sys
from collections.abc import Iterator
from pathlib import Path

import click

from heldout_cli.main import _SECTIONS, cli

INTRODUCTION = """\
# Commands

<!-- `make commands` writes this page from the commands' help. Do not edit it by hand. -->

This page holds what `heldout COMMAND --help` prints for each command. `heldout --version` prints
the software release. The [glossary](../concepts.md#glossary) explains the terms, and
[the home's page](home.md) has the exit statuses, files and environment variables.
"""


def subcommand(parent: click.Context, name: str) -> click.Context:
    assert isinstance(parent.command, click.Group)
    command = parent.command.get_command(parent, name)
    assert command is not None
    return click.Context(command, parent, name)


def summary_row(context: click.Context) -> str:
    summary = " ".join((context.command.help or "").split("\n\n")[0].split())
    link = f"[Usage](#{context.command_path.replace(' ', '-')})"
    return f"| `{context.info_name}` | {summary} | {link} |"


def help_blocks(context: click.Context) -> Iterator[str]:
    """The help of a command, and then that of each of its subcommands."""
    yield f"### {context.command_path}\n\n```text\n{context.get_help()}\n```\n"
    if isinstance(context.command, click.Group):
        for name in context.command.list_commands(context):
            yield from help_blocks(subcommand(context, name))


def page() -> str:
    # A fixed width keeps the page the same in every terminal. No command lists its --help.
    root = click.Context(cli, info_name="heldout", terminal_width=100, help_option_names=[])
    blocks = [INTRODUCTION]
    for heading, names in _SECTIONS.items():
        contexts = [subcommand(root, name) for name in names]
        blocks.append(f"## {heading}\n\n| Command | What it does | |\n|---|---|---|")
        blocks.append("\n".join(map(summary_row, contexts)) + "\n")
        for context in contexts:
            blocks.extend(help_blocks(context))
    return "\n".join(blocks)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), "utf-8")
