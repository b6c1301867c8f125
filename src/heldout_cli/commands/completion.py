"""Shell completion."""

import click
from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion_command(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options and files in this shell.

    \b
    bash, zsh:  eval "$(heldout completion bash)"    in ~/.bashrc or ~/.zshrc
    fish:       heldout completion fish | source     in config.fish
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(context.find_root().command, {}, "heldout", "_HELDOUT_COMPLETE").source())
