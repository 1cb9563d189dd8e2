"""`torch-metalq tune`: which products it times, how one wins, and the whole command."""

import json
import re
from collections import Counter
from dataclasses import replace
from itertools import cycle, pairwise
from random import Random
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_metalq as mq
from tests.support.command import run
from tests.support.models import tiny_model
from tests.support.references import exact_linear, random_weight, relative_error
from tests.support.targets import DEVICES
from torch_metalq._cli import tune as command
from torch_metalq._device import Device, device_for, present_device
from torch_metalq._device.backends import ShaderBackend
from torch_metalq._device.candidates import TOKEN_RANGES
from torch_metalq._device.metal import Metal
from torch_metalq._device.tuned_file import Tuned
from torch_metalq._hf.outline import model_outline
from torch_metalq._hf.packing import Packing
from torch_metalq._hf.random_models import byte_tokenizer
from torch_metalq._hf.source import Source
from torch_metalq._measure.tune import contest, tuner, workload
from torch_metalq._measure.tune.agenda import Case, Demand, agenda, model_demands
from torch_metalq._ops.dense import Linear
from torch_metalq._ops.operator import problem_of
from torch_metalq._plan.problem import Matrix, Product, plan_for
from torch_metalq._plan.profiles import APPLE, NVIDIA, MatVec

GPUS = [device for device in DEVICES if device != "cpu"]
Q4_0, ONE = mq.FORMATS["q4_0"], TOKEN_RANGES[0]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


class Calls(TorchDispatchMode):
    """Counts products by their kind and matrices."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, op, types, arguments=(), settings=None):
        name = op.name().removeprefix("metalq::")
        if op.namespace == "metalq" and re.search("linear|moe", name):
            matrices = tuple(
                (format, packed.shape[-2], mq.FORMATS[format].row_width(packed.shape[-1]))
                for packed, format in pairwise(arguments)
                if torch.is_tensor(packed) and packed.dtype == torch.uint8
            )
            self.seen[name.removeprefix("residual_").removesuffix("_linear"), matrices] += 1
        return op(*arguments, **settings or {})


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("phi3", {"pad_token_id": 0}), ("granitemoe", EXPERTS), ("gpt_oss", EXPERTS)],
)
def test_the_products_from_a_config_are_those_that_the_fused_model_runs(kind, settings, tmp_path):
    model = tiny_model(kind, **settings)
    model.config.save_pretrained(tmp_path)
    demands = model_demands(model_outline(Source.named(tmp_path), Packing(), None))
    mq.quantize_model(model)
    mq.fuse(model)
    with torch.no_grad(), Calls() as calls:
        model(torch.tensor([[1, 2, 3]]))
    found = Counter()
    for product, count, role in demands:
        matrices = tuple((format.name, rows, width) for format, rows, width in product.matrices)
        found[product.kind, matrices] += count * (role != "unfused")
        assert (product.experts, product.top_k) in ((0, 0), (4, 2))
    assert +found == calls.seen


def test_a_packed_folder_and_a_gguf_file_keep_their_own_formats(tmp_path):
    tokenizer = byte_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer))
    mq.quantize_model(model, "q4_0", overrides={"v_proj": "q8_0"})
    model.save_pretrained(tmp_path / "folder")
    mq.save_gguf(model, tokenizer, tmp_path / "file.gguf")
    for name, dtype in (("folder", torch.float32), ("file.gguf", torch.bfloat16)):
        outline = model_outline(Source.named(tmp_path / name), Packing(), None)
        assert all(parameter.is_meta for parameter in outline.parameters())
        assert model_demands(outline) == model_demands(model.to(dtype))
        with pytest.raises(ValueError, match="already quantised; leave out --format"):
            model_outline(Source.named(tmp_path / name), Packing("q8_0"), None)


def linear(rows, width=64):
    return Product("linear", torch.float32, (Matrix(Q4_0, rows, width),))


def test_decoding_the_largest_weights_comes_first_and_nothing_twice():
    small, large, head = linear(64), linear(256), linear(1000)
    demands = [Demand(small, 8, "layer"), Demand(large, 8, "layer"), Demand(head, 1, "head")]
    cases = agenda([demands], APPLE, {})
    assert cases[:3] == [(large, ONE), (head, ONE), (small, ONE)]
    assert max(case.tokens.most for case in cases if case.product == head) == 32
    assert agenda([demands, demands], APPLE, {cases[0]: Tuned(None, None, 1, 1)}) == cases[1:]


def test_prompts_that_the_vendors_matmul_serves_are_left_out():
    dense = replace(linear(256), dtype=torch.float16)
    routed = replace(dense, kind="grouped", experts=4, top_k=2)
    cases = agenda([[Demand(dense, 1, "layer"), Demand(routed, 1, "layer")]], NVIDIA, {})
    longest = [max(c.tokens.most for c in cases if c.product == each) for each in (dense, routed)]
    assert longest == [NVIDIA.shader_tokens, TOKEN_RANGES[-1].most]


@pytest.mark.parametrize("kind", ["linear", "qkv", "gated", "grouped", "moe"])
def test_a_workloads_expected_result_is_the_reference_decoders(kind, monkeypatch):
    monkeypatch.setattr(workload, "_MOST_COPIES", 3)
    wide, tall = Matrix(Q4_0, 192, 64), Matrix(mq.FORMATS["q8_0"], 64, 96)
    matrices = {
        "qkv": (wide, wide._replace(rows=0), wide),
        "gated": (wide, wide),
        "moe": (wide, tall),
    }
    routing = (5, 2) if kind in ("grouped", "moe") else ()
    product = Product(kind, torch.float32, matrices.get(kind, (wide,)), *routing)
    calls = workload.Workload(product, torch.device("cpu")).calls(20)
    assert relative_error(calls.call(calls.turns[0]).reference(), calls.expected) < 1e-5
    assert len({turn[-1].data_ptr() for turn in calls.turns}) == 3


def test_a_timed_run_is_a_program_whose_calls_each_read_other_weights(monkeypatch):
    monkeypatch.setattr(workload, "_MOST_COPIES", 3)
    monkeypatch.setattr(Device, "seconds", lambda _, run: run() or 1e-9)
    monkeypatch.setattr(contest, "_MOST_CALLS", 5)
    calls, launched = workload.Workload(linear(64), torch.device("cpu")).calls(20), []
    runtime = SimpleNamespace(launch=lambda *launch: launched.append(launch))
    timer = contest.Clock(ShaderBackend("metal", runtime, APPLE), calls, APPLE.one_token)
    scratch = set()
    for splits in (3, 2):
        assert timer.seconds(replace(APPLE.tiles[0], splits=splits)) == 1e-9 / 5
        for i, (plan, operands) in enumerate(launched[-5:]):
            assert [launch.kernel.family for launch in plan.launches] == ["qmm", "merge_splits"]
            assert operands[plan.launches[0].operands[1]] is calls.turns[i % 3][0]
            scratch.add(operands[-1].data_ptr())
    assert len(scratch) == 1


USUAL, FAST, FASTER = (MatVec(1, rows, 2) for rows in (4, 2, 8))


def winner(*clocks, unsound=()):
    ends = [contest.End(USUAL, clock) for clock in clocks]
    return contest.hold_contest(ends, [FAST, FASTER], lambda each: each not in unsound).winner


def steady(fast, faster):
    return {USUAL: 1e-4, FAST: fast * 1e-4, FASTER: faster * 1e-4}.get


def test_a_winner_is_right_and_faster_by_a_margin_over_its_whole_range(monkeypatch):
    monkeypatch.setattr(contest, "_WARM_UP_SECONDS", 0)
    assert winner(steady(0.9, 0.8)) == FASTER
    assert winner(steady(0.9, 0.8), unsound=[FASTER]) == FAST
    assert winner(steady(0.9, 0.8), unsound=[FAST, FASTER]) is None
    assert winner(steady(0.98, 1.5)) is None
    assert winner(steady(0.95, 1.1), steady(0.95, 0.5)) == FAST


def test_noise_and_a_drifting_clock_seldom_make_a_winner(monkeypatch):
    monkeypatch.setattr(contest, "_WARM_UP_SECONDS", 0)
    random = Random(0)
    wins = [winner(lambda _: 1e-4 * random.lognormvariate(0, 0.02)) for _ in range(200)]
    assert sum(each is not None for each in wins) <= 4
    ticks = iter(range(1000))
    assert winner(lambda _: 1e-4 * 0.98 ** next(ticks)) is None
    luck = cycle([0.5, 1.01, 1.01])
    assert winner(lambda each: 1e-4 * (next(luck) if each == FAST else 1)) is None


def test_on_the_cpu_there_is_nothing_to_tune(capsys):
    status, out, _ = run(capsys, "tune", "--device", "cpu")
    assert (status, out.startswith("There is nothing to tune on the CPU")) == (0, True)
    status, _, err = run(capsys, "tune", "--seconds", "0")
    assert (status, "expected a number above 0" in err) == (2, True)


SOUND, SPOILT, UNBUILT = MatVec(1, 2, 2), MatVec(1, 8, 2), MatVec(1, 8, 4)


@pytest.fixture
def rigged(tmp_path, monkeypatch):
    """Everything runs, but with few candidates, and on a clock that favours them."""
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCH_METALQ_TUNING")
    monkeypatch.setattr(workload, "_MOST_COPIES", 2)
    monkeypatch.setattr(contest, "_MOST_CALLS", 3)
    monkeypatch.setattr(contest, "_WARM_UP_SECONDS", 0)
    monkeypatch.setattr(tuner, "_LOOKAHEAD", 0)
    offered, real_seconds = {SOUND: 0.5}, contest.Clock.seconds

    def seconds(self, geometry):
        assert real_seconds(self, geometry) > 0
        return 1e-4 * offered.get(geometry, 1)

    monkeypatch.setattr(contest.Clock, "seconds", seconds)
    monkeypatch.setattr(tuner, "candidates_for", lambda *_: list(offered))
    return offered


@pytest.fixture
def folder(tmp_path):
    """With no weights. Its head is by far its largest matrix."""
    tiny_model(vocab_size=2000).config.save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def launched(backend, call):
    plans, launch = [], backend.runtime.launch
    backend.runtime.launch = lambda plan, operands: (plans.append(plan), launch(plan, operands))
    try:
        return call(), plans[-1]
    finally:
        del backend.runtime.launch


@pytest.mark.parametrize("device", GPUS)
def test_the_command_stores_a_profile_that_a_new_backend_uses(
    device, rigged, folder, capsys, monkeypatch
):
    flags = ("--device", device, "--format", "q4_0", "--seconds", "1e-9")
    status, out, err = run(capsys, "tune", folder, *flags)
    assert (status, "warning" in err) == (0, False), err
    assert re.search(r"linear q4_0 2000x64 +1 +100.00 us +50.00 us +2.00x +mat-vec 1x2", out)
    assert re.search(r"\n +1 +1 of 5 +100.00 us +50.00 us +2.00x", out)
    assert re.search(r"Cases timed: 1\. Made faster: 1\..*\nCases left", out)

    backend, _, _, store = device_for(present_device(device))._select()
    x, packed = torch.randn(1, 64), random_weight(2000, 64, "q4_0")
    y, plan = launched(
        backend, lambda: backend.run(Linear(x.to(device), packed.to(device), "q4_0"))
    )
    assert plan.kernels == plan_for(problem_of(linear(2000), 1), backend.profile, SOUND).kernels
    assert relative_error(y, exact_linear(x, packed, "q4_0")) <= 1e-5

    assert run(capsys, "tune", folder, *flags)[0] == 0
    assert [entry["kind"] for entry in json.loads(store.path.read_text())["entries"]] == [
        *("linear", "gated")
    ]
    if device == "mps":
        with monkeypatch.context() as patch:
            mode = store.read()[linear(2000), ONE].metal4
            patch.setattr(Metal, "metal4_mode", lambda *_: None if mode else "staged")
            assert "linear q4_0 2000x64" in run(capsys, "tune", folder, *flags)[1]
    store.path.write_text("{")
    assert "will be replaced, because it is damaged" in run(capsys, "tune", folder, *flags)[1]
    assert run(capsys, "tune", folder, "--reset", *flags)[1].startswith(f"Removed {store.path}")
    assert list(store.read()) == [(linear(2000), ONE)]
    status, _, err = run(capsys, "tune", "./absent", "--reset", *flags)
    assert (status, "there is no file or folder" in err, store.path.exists()) == (1, True, True)
    assert run(capsys, "tune", "--reset", *flags)[1] == f"Removed {store.path}\n"
    assert store.describe().startswith("none;")


@pytest.mark.parametrize("device", GPUS)
def test_an_interruption_keeps_what_was_found(device, rigged, folder, capsys, monkeypatch):
    def tune_one(self, case, later, tune=tuner.Tuner.tune):
        if case.product != linear(2000):
            raise KeyboardInterrupt
        return tune(self, case, later)

    monkeypatch.setattr(tuner.Tuner, "tune", tune_one)
    assert run(capsys, "tune", folder, "--device", device, "--format", "q4_0")[0] == 130
    monkeypatch.setattr("torch_metalq._cli.doctor._check_kernels", lambda *_: [])
    monkeypatch.setattr(Metal, "examine_afresh", str)
    report = run(capsys, "doctor", "--device", device)[1]
    assert re.search(r"tuned profile: .*\.json, which changes 1 of the 1 ", report)


@pytest.mark.parametrize("device", GPUS)
def test_weights_too_large_for_the_memory_are_left_out(device, rigged, capsys, monkeypatch):
    monkeypatch.setattr(
        command, "common_models", lambda *_: {"big": [Demand(linear(2**27), 1, "head")]}
    )
    monkeypatch.setattr(device_for(present_device(device)), "memory", lambda: 6 * 10**9)
    status, out, _ = run(capsys, "tune", "--device", device)
    assert status == 0
    assert "Leaving out linear q4_0 134217728x64: its weights take 4.8 GB, over 1.0 GB." in out
    assert "timed before" not in out


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.filterwarnings("always")
def test_nothing_is_stored_where_the_planners_own_kernel_is_wrong(
    device, rigged, folder, capsys, monkeypatch
):
    exact = workload.Workload._exact_results
    monkeypatch.setattr(workload.Workload, "_exact_results", lambda self: 1.001 * exact(self))
    flags = ("--device", device, "--format", "q4_0", "--seconds", "1e-9")
    status, out, err = run(capsys, "tune", folder, *flags)
    assert (status, "Cases timed: 0" in out) == (1, True)
    assert re.search("a kernel was left out: qmv.* error of 0.001, where 1e-05 is allowed", err)


@pytest.mark.fake_mps
@pytest.mark.parametrize(("owner", "name"), [(tuner.Tuner, "_wrongness"), (Device, "seconds")])
def test_an_aborted_check_or_timing_gives_no_result(owner, name, rigged, monkeypatch):
    from tests.doubles.fake_mps import aborting

    usual = getattr(owner, name)

    def aborted(*arguments):
        with aborting():
            usual(*arguments)
        pytest.fail("it went unnoticed")

    device = Metal(present_device("mps"))
    tuning = tuner.Tuner(device.backend, device)
    case = Case(Product("linear", torch.float32, (Matrix(Q4_0, 64, 64),)), ONE)
    assert tuning.tune(case).geometry == SOUND
    monkeypatch.setattr(owner, name, aborted)
    with pytest.raises(torch.AcceleratorError, match="GPU Timeout"):
        tuning.tune(case)
    assert tuning.faults == []


@pytest.mark.fake_mps
def test_on_mps_a_wrong_or_unbuilt_candidate_never_wins(rigged):
    from tests.doubles.fake_mps import inject

    def skipping_late_rows(source):
        """Too late for the self-test's tiny case."""
        assert "row < row_count)" in source
        return source.replace("row < row_count)", "row < row_count && row != 1500)")

    rigged |= {SPOILT: 0.1, UNBUILT: 0.1}
    device = Metal(present_device("mps"))
    tuning = tuner.Tuner(device.backend, device)
    # In float32, eight rows would not fit the registers, and be cut to four.
    product = Product("linear", torch.float16, (Matrix(Q4_0, 2000, 64),))
    with (
        inject("^qmv.*_1_8_2_1$", edit=skipping_late_rows),
        inject("^qmv.*_1_8_4_1$", compile_error="too few registers"),
    ):
        assert tuning.tune(Case(product, ONE)).geometry == SOUND
    unbuilt, spoilt = tuning.faults
    assert "too few registers" in unbuilt
    assert "relative error of nan" in spoilt
