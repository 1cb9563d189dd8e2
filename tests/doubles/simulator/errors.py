"""What the simulator raises."""


class CompileError(Exception):
    """The source is not in the subset of Metal that the shaders keep to."""


class KernelFault(Exception):
    """A launch broke one of Metal's rules or limits, or its result depends on the schedule."""


class MissingToolError(RuntimeError):
    """The simulator cannot run on this machine. This says nothing about the shader."""
