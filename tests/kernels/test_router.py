"""The choice of experts against float64 torch and transformers' routers, on every target."""

import math
from importlib import import_module

import pytest
import torch
import transformers

from tests.support.nvrtc_builds import HOPPER, CompileOnly, are_binaries
from tests.support.references import MAT_VEC_BOUNDS
from tests.support.targets import DEVICES, DTYPES, TARGETS, call_on, parametrize
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._ops.router import Route, route
from torch_metalq._plan.profiles import NVIDIA

F32, F16, BF16 = DTYPES

# The sizes of one row share a kernel.
CASES = [
    ("softmax", True, F32, F32, (33, 40, 64)),
    ("softmax", False, F32, F32, (33, 60)),
    ("softmax", True, BF16, BF16, (128,)),
    ("sigmoid", True, F32, F32, (129, 256)),
    ("sigmoid", False, F16, F32, (1, 2, 8, 32)),
    ("none", True, BF16, F16, (384, 512)),
    ("none", False, F32, F32, (513, 1024)),
]


def run(target, logits, top_k, scoring, normalize, dtype=F32, *options):
    ids = torch.full((len(logits), top_k), -1)
    call = call_on(target.device, "_route", logits, ids, scoring, normalize, dtype, *options)
    weights = target.backend().run(call).cpu()
    assert (weights.shape, weights.dtype, weights.is_contiguous()) == (ids.shape, dtype, True)
    return weights, call.ids.cpu()


def ranked(row):
    """NaN, then by falling value. Python's sort keeps ties in order."""
    return sorted(range(len(row)), key=lambda i: (0, 0) if math.isnan(row[i]) else (1, -row[i]))


def assert_is_right(target, logits, top_k, scoring, normalize, dtype=F32):
    weights, ids = run(target, logits, top_k, scoring, normalize, dtype)
    assert ids.tolist() == [ranked(row)[:top_k] for row in logits.tolist()]
    exact = logits.double()
    scores = {"none": exact, "softmax": exact.softmax(-1), "sigmoid": exact.sigmoid()}[scoring]
    exact = scores.gather(-1, ids)
    if normalize:
        exact /= exact.sum(-1, keepdim=True)
    torch.testing.assert_close(
        weights.double(), exact, rtol=MAT_VEC_BOUNDS[dtype], atol=1e-30, equal_nan=True
    )


@parametrize("target", TARGETS)
@pytest.mark.parametrize(("scoring", "normalize", "logits_dtype", "dtype", "sizes"), CASES)
def test_random_tied_and_sorted_logits(target, scoring, normalize, logits_dtype, dtype, sizes):
    for experts in sizes:
        row = 2 * torch.randn(experts)
        logits = torch.stack([row, row.round(), row.sort().values, -row.sort().values, 0 * row])
        if scoring == "none" and normalize:
            # A sum that cancels has no bound on its relative error.
            logits = logits.abs() + 1
        for top_k in {min(k, experts) for k in (1, 8, 32, 33, experts)}:
            assert_is_right(target, logits.to(logits_dtype), top_k, scoring, normalize, dtype)


@parametrize("target", TARGETS)
@pytest.mark.parametrize(("scoring", "normalize", "logits_dtype", "dtype", "sizes"), CASES)
def test_infinite_and_nan_logits(target, scoring, normalize, logits_dtype, dtype, sizes):
    logits = torch.rand(6, sizes[-1]) + 1
    logits[0, 3:] = logits[1] = logits[2, ::2] = -torch.inf
    logits[3, 5], logits[3, 9], logits[3, 7] = torch.nan, -torch.nan, torch.inf
    logits[4] = torch.nan
    logits[5, 11] = torch.inf
    assert_is_right(target, logits.to(logits_dtype), 6, scoring, normalize, dtype)


@parametrize("target", TARGETS)
def test_logits_far_from_zero_keep_their_weights(target):
    for offset in (-300, 300):
        assert_is_right(target, torch.randn(2, 40) + offset, 8, "softmax", True)
        assert_is_right(target, torch.randn(2, 40) + offset, 8, "softmax", False)
        assert_is_right(target, torch.randn(2, 256) + offset, 8, "sigmoid", True)


@parametrize("target", TARGETS)
def test_no_tokens_and_a_strided_view(target):
    run(target, torch.randn(0, 40), 4, "softmax", True)
    assert_is_right(target, torch.randn(40, 3).T, 4, "softmax", True)


@parametrize("target", TARGETS)
@parametrize(
    "model, name, normalize",
    [
        ("mixtral", "Mixtral", True),
        ("qwen3_moe", "Qwen3Moe", True),
        ("qwen3_moe", "Qwen3Moe", False),
        ("granitemoe", "GraniteMoe", True),
        ("gpt_oss", "GptOss", True),
    ],
)
def test_two_launches_do_what_transformers_routers_do(target, model, name, normalize):
    config = getattr(transformers, f"{name}Config")(hidden_size=256, num_experts_per_tok=4)
    config.num_experts = config.num_local_experts = 40
    config.norm_topk_prob = normalize
    module = import_module(f"transformers.models.{model}.modeling_{model}")
    router = getattr(module, f"{name}TopKRouter")(config).requires_grad_(False)
    for parameter in router.parameters():
        parameter.normal_(std=0.1)
    x = torch.randn(3, 256)
    # The order of a router's results depends on the release.
    chosen = {part.dtype: part for part in router(x) if part.shape == (3, 4)}

    logits = target.run("_float_linear", x, router.weight, F32, getattr(router, "bias", None))
    weights, ids = run(target, logits, 4, "softmax", normalize)
    assert torch.equal(ids, chosen[torch.int64])
    torch.testing.assert_close(weights, chosen[F32], rtol=1e-5, atol=0)


def assert_routes_as(router, target, scoring, normalize, bias=None, eps=0.0):
    logits, *chosen = router(torch.randn(5, 32))
    options = (bias, router.num_group, router.topk_group, eps, None, router.routed_scaling_factor)
    found = run(target, logits, router.top_k, scoring, normalize, F32, *options)
    ours, theirs = (torch.zeros_like(logits).scatter(1, ids, y) for y, ids in (found, chosen))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


@parametrize("target", TARGETS)
@parametrize("normalize", [True, False])
def test_it_chooses_among_groups_as_deepseek_does(target, normalize):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    for experts, groups, top_groups in ((256, 8, 4), (160, 1, 1), (192, 32, 5), (130, 2, 1)):
        sizes = {"n_routed_experts": experts, "n_group": groups, "topk_group": top_groups}
        config = transformers.DeepseekV3Config(hidden_size=32, norm_topk_prob=normalize, **sizes)
        router = DeepseekV3TopkRouter(config).requires_grad_(False)
        router.weight.normal_(std=0.3)
        bias = router.e_score_correction_bias.normal_(mean=-1, std=0.3)
        assert_routes_as(router, target, "sigmoid", normalize, bias, 1e-20)


@parametrize("target", TARGETS)
def test_and_as_deepseek_v2_does(target):
    from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter

    # The last keeps fewer experts than it chooses.
    for experts, groups, top_groups in ((64, 8, 3), (60, 2, 1), (64, 32, 5), (48, 24, 2)):
        sizes = {"n_routed_experts": experts, "n_group": groups, "topk_group": top_groups}
        way = {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0}
        config = transformers.DeepseekV2Config(hidden_size=32, num_experts_per_tok=6, **way | sizes)
        router = DeepseekV2TopkRouter(config).requires_grad_(False)
        router.weight.normal_(std=0.3)
        assert_routes_as(router, target, "softmax", False)


@parametrize("target", TARGETS)
def test_logits_that_are_not_finite_still_give_distinct_experts_of_a_group(target):
    logits = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]]).repeat(1, 256)
    _, ids = run(target, logits, 8, "sigmoid", True, F32, torch.zeros(256), 8, 4)
    assert ids.tolist() == [list(range(8))] * 3


@parametrize("target", TARGETS)
def test_each_weight_takes_its_experts_scale(target):
    logits, scales = torch.randn(3, 40), torch.randn(40)
    plain, ids = run(target, logits, 4, "softmax", True)
    weights, _ = run(target, logits, 4, "softmax", True, F32, None, 1, 1, 0.0, scales, 3.0)
    torch.testing.assert_close(weights, 3 * plain * scales[ids])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.ones(2, 8).double()}, "logits must be float32"),
        ({"logits": torch.ones(8)}, r"logits must have shape \[tokens, experts\]"),
        ({"logits": torch.ones(2, 1025)}, "from 1 to 1024 experts"),
        ({"ids": torch.ones(2, 3).int()}, "ids must be int64"),
        ({"ids": torch.ones(1, 3).long()}, r"ids must have shape \[2, k\]"),
        ({"ids": torch.ones(2, 0).long()}, "k from 1 to 8"),
        ({"ids": torch.ones(2, 9).long()}, "k from 1 to 8"),
        ({"ids": torch.ones(3, 2).long().T}, "ids must be contiguous"),
        ({"scoring": "tanh"}, "scoring must be one of none, softmax, sigmoid"),
        ({"bias": torch.ones(8)}, "a bias needs sigmoid scoring"),
        ({"expert_scales": torch.ones(7)}, r"expert_scales must have shape \[8\]"),
        ({"groups": 2, "scoring": "sigmoid"}, "groups need a bias or a softmax"),
        ({"eps": 0.5}, "eps needs a bias"),
        ({"bias": torch.ones(8), "scoring": "sigmoid", "groups": 3}, "1 of 3 groups of 8"),
        ({"bias": torch.ones(8), "scoring": "sigmoid", "top_groups": 2}, "2 of 1 groups of 8"),
        ({"dtype": torch.int64}, "dtype must be float32"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = Route(torch.randn(2, 8), torch.ones(2, 3).long(), "softmax", True, F32)
    route(*good.arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        route(**vars(good) | change)


@parametrize("device", DEVICES)
def test_the_schema_says_what_is_written(device):
    call = call_on(
        device, "_route", torch.randn(2, 40), torch.ones(2, 3).long(), "softmax", True, F32
    )
    torch.library.opcheck(route, call.arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.usefixtures("needs_nvrtc")
@parametrize("scoring, normalize", [("softmax", False), ("sigmoid", True)])
def test_it_compiles_for_nvidia(scoring, normalize):
    runtime = CompileOnly(NVIDIA, HOPPER)
    call = Route(torch.ones(1, 128, dtype=BF16), torch.ones(1, 8).long(), scoring, normalize, BF16)
    call.expert_scales = torch.ones(128, dtype=BF16)
    call.bias = torch.ones(128) if scoring == "sigmoid" else None
    ShaderBackend("cuda", runtime, NVIDIA).run(call)
    assert are_binaries(runtime.binaries)
