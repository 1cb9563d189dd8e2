"""Compiles one library into the current folder. native_build.py runs it as a child process."""

import json
import shlex
import sys
from pathlib import Path

from torch.utils import cpp_extension


def main(name: str, sources: list[str], compile_flags: list[str], link_flags: list[str]) -> None:
    # cpp_extension gives this path to the shell unquoted, which breaks when it has a space.
    Path("torch_lib").symlink_to(cpp_extension.TORCH_LIB_PATH)
    cpp_extension.TORCH_LIB_PATH = "torch_lib"
    try:
        cpp_extension.load(
            name,
            sources,
            extra_cflags=[shlex.quote(flag) for flag in compile_flags],
            extra_ldflags=[shlex.quote(flag) for flag in link_flags],
            build_directory=str(Path.cwd()),
            is_python_module=False,
            verbose=True,
        )
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error.__cause__ or error}")


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
