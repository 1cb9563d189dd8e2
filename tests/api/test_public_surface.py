"""A program written against release 25ea442 keeps working: its names, parameters and flags stay.

`surface.json` is what `surface()` returned under that release, and is never regenerated. Anything
may be added, if a caller can leave it out.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import runpy
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

import torch_metalq as mq

RECORD = Path(__file__).parents[1] / "fixtures" / "release_25ea442" / "surface.json"
RELEASED = json.loads(RECORD.read_bytes())
PREFIX = "TORCH_METALQ_"


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "torch_metalq"


def members(kind, released):
    """The parameters of each method, and None for any other attribute."""
    names = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}
    # It may be inherited from another library by now.
    names |= {name for name in released if hasattr(kind, name)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    found = {name: getattr(kind, name, None) for name in sorted(names) if name[0] != "_"}
    return {name: parameters(value) if callable(value) else None for name, value in found.items()}


def describe(value, released_members=()):
    if inspect.isclass(value):
        return {
            # Format's private fields follow its public ones.
            "parameters": [p for p in parameters(value) if not p[0].startswith("_")],
            "bases": [base.__name__ for base in value.__mro__[1:-1] if not is_ours(base)],
            "members": members(value, released_members),
        }
    return {"parameters": parameters(value)} if callable(value) else {}


def format_facts(format):
    return [format.ggml_type, format.block_size, format.block_bytes]


def schema_of(name):
    return getattr(torch.ops.metalq, name).default._schema


def arguments_of(parser):
    """Yields the name and arguments of this command, and of each one under it."""
    options, positionals = {}, []
    for action in parser._actions:
        if isinstance(action.choices, dict) and action.nargs == argparse.PARSER:
            for command in action.choices.values():
                yield from arguments_of(command)
            continue
        argument = {
            "nargs": action.nargs,
            "default": "every format" if action.default == [*mq.FORMATS] else repr(action.default),
            "const": repr(action.const),
            "required": action.required,
            "choices": action.choices and list(map(str, action.choices)),
        }
        options |= dict.fromkeys(action.option_strings, argument)
        positionals += [] if action.option_strings else [argument]
    yield parser.prog, {"options": options, "positionals": positionals}


@cache
def commands():
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        mock.patch.object(sys, "argv", ["torch-metalq", "--help"]),
        suppress(SystemExit),
    ):
        runpy.run_module("torch_metalq", run_name="__main__")
    return dict(arguments_of(print_help.call_args.args[0]))


def strings_in_the_code():
    return {
        node.value
        for path in Path(mq.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }


def surface():
    operators = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    public = sorted(name for space, _, name in operators if space == "metalq" and name[0] != "_")
    return {
        "names": {name: describe(getattr(mq, name)) for name in mq.__all__},
        "formats": {name: format_facts(format) for name, format in mq.FORMATS.items()},
        "operators": {name: str(schema_of(name)) for name in public},
        "commands": commands(),
        "settings": sorted(filter(re.compile(rf"{PREFIX}\w+").fullmatch, strings_in_the_code())),
    }


def assert_takes_the_same_calls(now, then):
    def positional(listed):
        return [parameter for parameter in listed if "POSITIONAL" in parameter[1]]

    assert positional(now)[: len(positional(then))] == positional(then)
    assert [parameter for parameter in then if parameter not in now] == []
    added = [parameter for parameter in now if parameter not in then]
    assert [name for name, kind, default in added if default is None and "VAR" not in kind] == []


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name_keeps_its_parameters_and_members(name):
    assert name in mq.__all__
    then = RELEASED["names"][name]
    now = describe(getattr(mq, name), then.get("members", ()))
    assert now.keys() == then.keys()
    assert_takes_the_same_calls(now.get("parameters", []), then.get("parameters", []))
    assert set(now.get("bases", ())) >= set(then.get("bases", ()))
    for member, listed in then.get("members", {}).items():
        assert (now["members"][member] is None) == (listed is None), member
        assert_takes_the_same_calls(now["members"][member] or [], listed or [])


def test_the_names_and_flags_for_pictures_stay():
    """They came after that release. A program that does not ask for a projector gets none."""
    for name, default in (
        ("load_gguf", "False"),
        ("load_gguf_processor", "True"),
        ("save_gguf", "True"),
    ):
        assert name in mq.__all__
        assert ["mmproj", "KEYWORD_ONLY", default] in parameters(getattr(mq, name))
    flags = {name: command["options"].keys() for name, command in commands().items()}
    assert flags["torch-metalq generate"] >= {"--image", "--mmproj", "--max-megapixels"}
    assert flags["torch-metalq quantize"] >= {"--mmproj", "--no-mmproj"}


def test_the_formats_and_recipes_stay():
    assert {n: format_facts(mq.FORMATS[n]) for n in RELEASED["formats"]} == RELEASED["formats"]
    for recipe in ("iq2_m", "q3_k_m", "iq4_xs_m", "q4_k_m", "q5_k_m"):
        assert mq.MetalQConfig(recipe).format == recipe


@pytest.mark.parametrize("name", RELEASED["operators"])
def test_an_operator_keeps_its_schema(name):
    now, then = schema_of(name), torch._C.parse_schema(RELEASED["operators"][name])
    assert now.is_backward_compatible_with(then), f"{then} became {now}"


def assert_takes_the_same_values(now, then):
    assert {**now, "choices": None} == {**then, "choices": None}
    if now["choices"]:
        assert then["choices"]
        assert set(now["choices"]) >= set(then["choices"])


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags(command):
    def by_name(arguments):
        return arguments["options"] | dict(enumerate(arguments["positionals"]))

    now, then = by_name(commands()[command]), by_name(RELEASED["commands"][command])
    for name, argument in then.items():
        assert_takes_the_same_values(now[name], argument)
    assert [name for name in now.keys() - then.keys() if now[name]["required"]] == []


def test_the_settings_stay():
    """Most are read only on a GPU. What each does is tested beside its feature."""
    named = {PREFIX + text.removeprefix(PREFIX) for text in strings_in_the_code()}
    assert set(RELEASED["settings"]) - named == set()
