"""The private names of transformers' server that we use, for release 5.27.

They are apart from those in `_hf/compat.py` because they need the `serve` extra.
tests/internals/test_compat.py has a test for each.
"""

from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import (
    Detokenizer,
    GenerationState,
    Modality,
    get_response_template,
)
from transformers.cli.serving.utils import _StreamError as StreamError

__all__ = [
    "ChatCompletionHandler",
    "CompletionHandler",
    "Detokenizer",
    "GenerationState",
    "Modality",
    "ResponseHandler",
    "StreamError",
    "build_server",
    "get_response_template",
]
