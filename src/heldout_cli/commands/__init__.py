"""The commands, by party. Each returns its exit status."""

import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

PATH = click.Path(path_type=Path)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def digest(text: str) -> str:
    """The type of an option that takes a SHA-256."""
    if not (found := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", text.strip().lower())):
        raise click.BadParameter("write the whole SHA-256, as 64 hexadecimal digits.")
    return found[1]


class Lazy(click.Group):
    """Imports a command's module only when the command is used.

    `sections` gives, under each heading of the help, the commands and their modules.
    """

    def __init__(
        self, *arguments: Any, sections: dict[str, dict[str, str]], **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self._sections = sections
        self._modules = {
            name: module for part in sections.values() for name, module in part.items()
        }

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands under their headings, each with its help's whole first paragraph."""
        width = max(map(len, self._modules))
        for heading, names in self._sections.items():
            rows = []
            for name in names:
                command = self.get_command(ctx, name)
                assert command and command.help
                rows.append((name.ljust(width), " ".join(command.help.split("\n\n")[0].split())))
            with formatter.section(heading):
                formatter.write_dl(rows)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return None
        module = importlib.import_module(f"{__name__}.{self._modules[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """Complete names without their help, which would import every command at each key press."""
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name) for name in self._modules if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)
