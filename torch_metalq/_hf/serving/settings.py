"""What the person who starts a server chooses, and the socket that it listens on."""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address

KEY_VARIABLE = "TORCH_METALQ_API_KEY"
_BYTES_FOR_A_TOKEN, _LEAST_BODY_BYTES = 32, 1 << 20
# For a model that states none. A batch may always hold this many positions.
USUAL_CONTEXT = 32768


@dataclass(frozen=True)
class Settings:
    # What requests call the model.
    name: str
    api_key: str | None = field(default=None, repr=False)
    # Of the web pages that may use it.
    origins: Sequence[str] = ()
    # The most tokens of a prompt and its reply together. None for the model's own.
    context: int | None = None
    # For a request that sets no limit.
    max_new_tokens: int = 2048
    # The most replies in a batch, and the most requests that wait beyond those.
    parallel: int = 8
    queue: int = 64
    prefix_cache: int | str = "2GB"
    kv_bits: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise ValueError("the API key must be one word of printable ASCII characters")
        for origin in self.origins:
            if not re.fullmatch(r"[a-z][a-z\d+.-]*://[^/*\s]+", origin):
                raise ValueError(f"{origin!r} is not an origin, such as http://localhost:3000")


def most_body_bytes(context: int) -> int:
    """So that a text that is far too long is refused without being tokenized."""
    return max(_LEAST_BODY_BYTES, _BYTES_FOR_A_TOKEN * context)


def is_loopback(host: str) -> bool:
    """No name is looked up, since its owner could point it anywhere."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if not (api_key or is_loopback(host)):
        raise ValueError(
            f"other machines could reach {host or 'that address'}, so it needs --api-key, "
            f"or {KEY_VARIABLE} in the environment"
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(f"cannot listen on port {port} of {host}: {error.strerror}") from error
    # Connections inherit this. Without it a small piece of a stream may wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
