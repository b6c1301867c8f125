"""The command that turns a repository into a recipe and a plan."""

from collections import Counter
from pathlib import Path

import click

from heldout_cli.commands import PATH, json_option
from heldout_cli.output import text


@click.command("resolve")
@click.argument("repository", type=PATH)
@click.option("-o", "--output", required=True, type=PATH, help="The new folder to write.")
@click.option(
    "--use",
    multiple=True,
    metavar="FILE",
    help="The dependency list, container definition or set-up script to follow. Repeatable.",
)
@json_option
def resolve_command(repository: Path, output: Path, use: tuple[str, ...], as_json: bool) -> None:
    """Read a repository, run none of it, and write a recipe, a plan and a review."""
    from heldout_app.reproduce.repository import proposal, writing

    writing.check_output(output)
    found = proposal.propose(repository, output, use)
    writing.write(found, output)
    if as_json:
        text.print_json(found.to_json())
        return
    changes = " with uncommitted changes" if found.recipe.changes else ""
    at = f"commit {found.recipe.revision}{changes}" if found.recipe.revision else "no commit"
    click.echo(f"Read {repository} at {at}.")
    click.echo(f"Wrote recipe.toml, setup.sh, plan.toml and review.md in {output}.")
    for step, name in (("build", "setup.sh"), ("run", "plan.toml")):
        if questions := found.stopping(step):
            click.echo(f"To settle before the {step}, in {name}:")
            click.echo("\n".join(f"  {writing.describe(question)}" for question in questions))
    kinds = Counter(finding.kind for finding in found.survey.findings if not finding.stops)
    if kinds:
        click.echo(f"Also in review.md: {', '.join(f'{k} ({n})' for k, n in kinds.items())}.")
    click.echo(f"Next: heldout build {output / 'recipe.toml'} -o {output / 'image.sif'}")
