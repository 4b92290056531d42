"""The command at the end of a report is one that lesion takes, for released results and for new ones."""

import inspect
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

import lesion
from lesion.cli import app
from lesion.report import repeat

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
RELEASED = sorted(folder.name for folder in FIXTURES.iterdir())
COMMANDS = typer.main.get_command(app).commands


def opened(name, request):
    return lesion.load_result(FIXTURES / name) if name in RELEASED else request.getfixturevalue(name)


def roles(result):
    """The inputs, but for a circuit that was given as a list of names."""
    return [role for role in result.provenance["inputs"] if not isinstance(result.settings.get(role), list)]


@pytest.mark.parametrize("name", [*RELEASED, "result", "swept"])
def test_a_result_made_from_files_gives_flags_that_its_command_has(name, request):
    result = opened(name, request)
    files = {role: f"my {role}" for role in roles(result)}
    provenance = result.provenance | {"model": result.provenance["model"] | {"wrapped": False, "name": "m"}}
    words = shlex.split(
        repeat.command(replace(result, settings=result.settings | files, provenance=provenance))
    )
    assert words[:2] == ["lesion", result.kind]
    parsed = COMMANDS[result.kind].make_context(result.kind, words[2:]).params
    assert {role: str(parsed[role]) for role in files} == files
    assert "None" not in words


@pytest.mark.parametrize("name", [*(name for name in RELEASED if name != "reproduce"), "result", "swept"])
def test_a_result_made_in_memory_gives_a_call_that_fits_its_function(name, request):
    result = opened(name, request)
    call = repeat.command(result)
    function = call.removeprefix("lesion.").partition("(")[0]
    binding = SimpleNamespace(**{function: inspect.signature(getattr(lesion, function)).bind})
    variables = {role: object() for role in ["model", *roles(result)]}
    arguments = eval(call, {"lesion": binding} | variables).arguments
    assert arguments.items() >= variables.items()
    assert None not in arguments.values()


def test_a_task_takes_the_place_of_the_prompts(result):
    call = repeat.command(replace(result, settings=result.settings | {"task": "ioi"}))
    assert call.startswith("lesion.find_backups(model, task='ioi', ")


def test_every_switch_that_starts_on_can_be_turned_off():
    flags = {flag.opts[0] for command in COMMANDS.values() for flag in command.params}
    negated = {f"--{name.replace('_', '-')}" for name in repeat._NEGATED.values()}
    assert {flag for flag in flags if flag.startswith("--no-")} == negated
