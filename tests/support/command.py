"""The command line, through the entry point that the installed `torch-metalq` program calls."""

import pkgutil
import tomllib
from pathlib import Path

# From the project's file, so that the tests run in a checkout that is not installed.
_PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
main = pkgutil.resolve_name(_PROJECT["scripts"]["torch-metalq"])


def run(capsys, *arguments):
    """The exit status, then what was printed to stdout and to stderr."""
    try:
        status = main(arguments)
    except SystemExit as exit:
        status = exit.code
    return (status, *capsys.readouterr())
