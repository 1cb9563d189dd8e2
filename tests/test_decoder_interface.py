"""A format unlike any shipped one works in every shader, given only its decoder and its row."""

from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch

import torch_metalq as mq
from tests.references import bound, exact_linear, ggml_decode, relative_error
from tests.targets import SHADER_TARGETS, parametrize


@pytest.fixture(scope="module")
def iq4_xs(tmp_path_factory):
    text = (Path(__file__).parent / "shaders" / "iq4_xs.h").read_text()
    header = tmp_path_factory.mktemp("format") / "iq4_xs.h"
    levels = ", ".join(map(str, gguf.quants.IQ4_NL.kvalues))
    header.write_text(text.replace("LEVELS_FROM_GGUF", levels))
    layout = {"name": "iq4_xs", "block_size": 256, "block_bytes": 136}
    return replace(
        mq.FORMATS["q4_0"], **layout, _decoder="IQ4_XS", _header=str(header), _has_dot=False
    )


@parametrize("target", SHADER_TARGETS)
def test_a_format_with_large_blocks_and_a_codebook(target, iq4_xs):
    blocks = torch.randint(256, (21 * 3, 136), dtype=torch.uint8)
    blocks[:, :2] = (1e-3 * torch.rand(len(blocks), 1)).half().view(torch.uint8)
    packed = blocks.view(21, -1)
    backend, on_device = target.backend(), packed.to(target.device)

    decoded = backend.dequantize(on_device, iq4_xs, torch.float32)
    assert torch.equal(decoded.cpu(), ggml_decode(packed, "iq4_xs"))
    for tokens in (1, 3, 19):
        x = torch.randn(tokens, 768)
        y = backend.linear(x.to(target.device), on_device, iq4_xs, None).cpu()
        assert relative_error(y, exact_linear(x, packed, "iq4_xs")) <= bound(
            target, x.dtype, tokens
        )
