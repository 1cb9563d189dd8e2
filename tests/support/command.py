"""The command line, through the entry point that the installed `torch-metalq` program calls."""

from importlib.metadata import entry_points

main = entry_points(group="console_scripts")["torch-metalq"].load()


def run(capsys, *arguments):
    """The exit status, then what was printed to stdout and to stderr."""
    try:
        status = main(arguments)
    except SystemExit as exit:
        status = exit.code
    return (status, *capsys.readouterr())
