"""The public surface: tests/frozen/public.txt gains lines, and never loses one."""

import dataclasses
import inspect

import click

from checkout import CHECKOUT
from heldout_cli import api
from heldout_cli.main import cli
from heldout_control.service.access import ACCESS

LIST = CHECKOUT / "tests/frozen" / "public.txt"


def python():
    for name in api.__all__:
        yield f"api.{name}"
        thing = getattr(api, name)
        if dataclasses.is_dataclass(thing):
            yield from (f"api.{name}.{field.name}" for field in dataclasses.fields(thing))
        elif inspect.isfunction(thing):
            for place, p in enumerate(inspect.signature(thing).parameters.values()):
                where = "keyword" if p.kind == p.KEYWORD_ONLY else place
                needed = "required" if p.default is p.empty else "optional"
                yield f"api.{name}({p.name}): {where}, {needed}"


def commands(command, words):
    yield words
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for place, argument in enumerate(arguments):
        yield f"{words}: argument {place}, {argument.name}"
    for parameter in command.params:
        if isinstance(parameter, click.Option) and not parameter.hidden:
            yield from (f"{words} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{words} {name}")


def surface():
    return {*python(), *commands(cli, "heldout"), *(r for r in ACCESS if " /console" not in r)}


def test_nothing_public_has_gone():
    assert set(LIST.read_text().splitlines()) - surface() == set()


def test_nothing_became_public_by_accident():
    assert surface() - set(LIST.read_text().splitlines()) == set(), f"add these to {LIST.name}"
