"""The stored profile: its format, what is refused, and which problems its geometries serve."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from torch_metalq import FORMATS
from torch_metalq._base.settings import warn_once
from torch_metalq._device import tuned as tuning
from torch_metalq._device.candidates import TOKEN_RANGES, TokenRange, candidates_for, own_geometry
from torch_metalq._device.self_test import SelfTest
from torch_metalq._device.tuned import ProfileStore, find_tuned
from torch_metalq._device.tuned_file import Tuned, UnusableProfileError, parse_profile
from torch_metalq._ops import dense, linear_problem
from torch_metalq._ops.linear_problem import Residual
from torch_metalq._ops.operator import problem_of
from torch_metalq._ops.routing import Slots
from torch_metalq._ops.waves import WaveProblem
from torch_metalq._plan.problem import Matrix, Product, plan_for
from torch_metalq._plan.profiles import APPLE, APPLE_TENSOR, HOPPER, NVIDIA, MatVec, Tiled

# Never regenerate it: it stands for the files that users have. Its times are made up.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "tuning_v1.json"

Q4_K, ONE, LAST = FORMATS["q4_k"], TOKEN_RANGES[0], TOKEN_RANGES[-1]
LINEAR = Product("linear", torch.bfloat16, (Matrix(Q4_K, 4096, 4096),))
MOE = Product("moe", torch.bfloat16, (Matrix(Q4_K, 1024, 1024), Matrix(Q4_K, 1024, 512)), 32, 8)
GROUPED = replace(MOE, kind="grouped", matrices=MOE.matrices[:1])
QKV = replace(LINEAR, kind="qkv", matrices=(*LINEAR.matrices, *[Matrix(Q4_K, 1024, 4096)] * 2))
SLIM, TALL = MatVec(1, 2, 2), Tiled(64, 64, 32, 32, 32)


def won(geometry, metal4=None):
    return Tuned(geometry, metal4, 2e-3, 1e-3)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(tmp_path))
    monkeypatch.delenv("TORCH_METALQ_TUNING")
    warn_once.cache_clear()
    store = ProfileStore("mps", "Apple M2", "Darwin 24.1.0", APPLE)
    store.add({(LINEAR, ONE): won(SLIM)})
    return store


def test_a_version_1_file_opens():
    text = VERSION_1.read_bytes()
    table = parse_profile(text, json.loads(text)["made_for"], APPLE)
    assert [product.kind for product, _ in table] == ["linear", "gated", "qkv", "moe", "grouped"]
    assert table[LINEAR, ONE] == Tuned(SLIM, None, 120e-6, 100e-6)
    assert table[MOE, LAST].geometry == Tiled(32, 64, 32, 32, 32, units="staged")
    _, kept, joint, *_ = table.values()
    assert (kept.geometry, joint.geometry.each_splits) == (None, (2, 8, 8))


@pytest.mark.parametrize("profile", [APPLE, HOPPER], ids=lambda profile: profile.name)
def test_every_candidate_comes_back_as_it_was_stored(store, profile):
    store = ProfileStore("other", "a GPU", "a system", profile)
    cases = [(p, tokens) for p in (LINEAR, QKV, MOE) for tokens in TOKEN_RANGES[::3]]
    offered = {case: candidates_for(*case, profile) for case in cases}
    for i in range(max(map(len, offered.values()))):
        table = {case: won(each[i]) for case, each in offered.items() if i < len(each)}
        store.path.unlink(missing_ok=True)
        store.add(table)
        assert store.read() == table


def test_the_planner_uses_it_unless_it_is_turned_off(store, monkeypatch):
    problem = problem_of(LINEAR, 1)
    assert store.plan(problem) is plan_for(problem, APPLE, SLIM)
    assert re.fullmatch(
        f"{re.escape(str(store.path))}, which changes 1 of the 1 .*", store.describe()
    )
    monkeypatch.setenv("TORCH_METALQ_TUNING", "0")
    assert replace(store).plan(problem).launches == plan_for(problem, APPLE).launches
    assert plan_for(problem, APPLE).launches != plan_for(problem, APPLE, SLIM).launches
    assert store.describe() == "none is used, because TORCH_METALQ_TUNING is 0"
    monkeypatch.setenv("TORCH_METALQ_TUNING", "maybe")
    with pytest.raises(ValueError, match="TORCH_METALQ_TUNING must be 0 or 1, got 'maybe'"):
        replace(store).plan(problem)


def test_a_process_keeps_the_profile_that_it_first_used(store):
    assert store.find(problem_of(LINEAR, 1))
    store.add({(LINEAR, ONE): won(None), (MOE, ONE): won(SLIM)})
    assert store.find(problem_of(LINEAR, 1)).geometry == SLIM
    assert store.find(problem_of(MOE, 1)) is None


def test_more_results_are_added_and_a_failed_write_loses_none(store, monkeypatch):
    store.add({(MOE, ONE): won(SLIM)})
    both = store.read()
    assert list(both) == [(LINEAR, ONE), (MOE, ONE)]

    def half_written(path, text):
        path.write_bytes(text[:100].encode())
        raise OSError("the disk is full")

    monkeypatch.setattr(Path, "write_text", half_written)
    with pytest.raises(OSError, match="the disk is full"):
        store.add({(GROUPED, ONE): won(SLIM)})
    assert store.read() == both
    assert not list(store.path.parent.glob("*.partial"))


def assert_ignored(store, cause):
    problems = [problem_of(LINEAR, tokens) for tokens in (1, 2)]
    message = f"{re.escape(str(store.path))}, because .*{cause}.*`torch-metalq tune` again"
    with pytest.warns(RuntimeWarning, match=message) as caught:
        plans = [store.plan(problem) for problem in problems]
    assert len(caught) == 1
    assert [p.launches for p in plans] == [plan_for(p, APPLE).launches for p in problems]
    assert re.search(f"is ignored, because .*{cause}", store.describe())


def test_another_gpu_or_system_makes_it_stale(store):
    assert_ignored(replace(store, gpu="Apple M5"), "made for Apple M2, and this is Apple M5")
    newer = replace(store, system="Darwin 99")
    assert_ignored(newer, "and this is Darwin 99")
    newer.add({(MOE, ONE): won(SLIM)})
    assert list(newer.read()) == [(MOE, ONE)]


def test_other_kernels_results_serve_until_they_are_timed_again(store, monkeypatch):
    before = tuning.kernels_digest()
    monkeypatch.setattr(tuning, "kernels_digest", lambda: "newer")
    store.add({(MOE, ONE): won(SLIM)})
    older = replace(won(SLIM), other_kernels=before)
    assert store.read() == {(LINEAR, ONE): older, (MOE, ONE): won(SLIM)}
    assert store.find(problem_of(LINEAR, 1)) == older
    assert "would time 1 of them again" in store.describe()
    store.add({(LINEAR, ONE): won(None)})
    assert "again" not in store.describe()


@pytest.mark.parametrize("name", ["mat_vec.h", "qmm.metal"])
def test_the_version_follows_the_shaders(name, monkeypatch):
    before, read = tuning.kernels_digest(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b" " * (path.name == name))
    assert tuning.kernels_digest.__wrapped__() != before


def test_the_version_ignores_the_shaders_that_are_not_tuned(monkeypatch):
    before, read = tuning.kernels_digest(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda p: read(p) + b" " * (p.stem == "rotary"))
    assert tuning.kernels_digest.__wrapped__() == before


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (linear_problem, "_LEAST_SPLIT_VALUES", 4096),
        (tuning, "APPLE", replace(APPLE, few_rows=255)),
    ],
)
def test_the_version_follows_the_planner_and_the_tile_sizes(module, name, value, monkeypatch):
    before = tuning.kernels_digest()
    monkeypatch.setattr(module, name, value)
    assert tuning.kernels_digest.__wrapped__() != before


@pytest.mark.parametrize("name", ["tuning_25ea442.json", "tuning_25ea442_few_tokens.json"])
def test_the_last_releases_profile_is_still_in_use(store, name):
    """The second has geometries that today's tuner would not offer."""
    text = VERSION_1.with_name(name).read_bytes()
    stored = json.loads(text)
    store = replace(store, gpu=stored["made_for"]["gpu"], system=stored["made_for"]["system"])
    store.path.write_bytes(text)
    table = store.read()
    assert len(table) == len(stored["entries"]) > 0
    for (product, tokens), tuned in table.items():
        assert store.find(problem_of(product, tokens.most)) == (tuned if tuned.geometry else None)
    store.add({(GROUPED, LAST): won(None)})
    assert store.read() == {**table, (GROUPED, LAST): won(None)}


DAMAGE = [
    ("\n  ]\n}", "", "not JSON"),
    ('"format_version": 1', '"format_version": 2', "format_version 2, and this .* up to 1"),
    ('"format_version": 1', '"format_version": true', "no format_version"),
    ('"entries"', '"entrees"', "lacks made_for or entries"),
    ('"rows": 2', '"rows": 64', "entry 1 is damaged: its geometry"),
    ('"rows": 2', '"rows": 0', "its geometry"),
    ('"rows": 2', '"rows": "2>(); //"', "its geometry"),
    ('"simdgroups": 2', '"simdgroups": 2, "sharers": 3', "its geometry"),
    ('"MatVec"', '"Tiled"', "its geometry"),
    ('"geometry"', '"shape"', "it lacks 'geometry'"),
    ('"metal4": null', '"metal4": "fragments"', "its metal4"),
    ('"linear"', '"moe"', "its kind"),
    ('"bfloat16"', '"int8"', "or dtype"),
    ('"q4_k"', '"q4_z"', "unknown format"),
    ("4096, 4096", "0, 4096", "its matrix"),
    ("4096, 4096", "4096, 100", "multiple of 256"),
    ('"top_k": 0', '"top_k": 2', "its routing"),
    ("[1, 1]", "[1, 9]", "range of tokens"),
    ("2000.0", "NaN", "its time"),
]


@pytest.mark.parametrize(("old", "new", "cause"), DAMAGE)
def test_a_damaged_file_is_ignored(store, old, new, cause):
    text = store.path.read_text()
    assert old in text
    store.path.write_text(text.replace(old, new))
    assert_ignored(store, cause)


def test_no_value_in_any_field_escapes_as_another_error():
    stored = json.loads(VERSION_1.read_bytes())
    refused = 0
    for entry in stored["entries"]:
        for field in entry:
            for value in (None, -1, 10**400, 0.5, "", [], [[]], [0, 0], {}, [["f16", 1, 1]] * 2):
                text = json.dumps(stored | {"entries": [entry | {field: value}]}).encode()
                try:
                    parse_profile(text, stored["made_for"], APPLE)
                except UnusableProfileError:
                    refused += 1
    assert refused > 400


def test_a_file_that_cannot_be_read_is_ignored(store):
    store.path.unlink()
    store.path.mkdir()
    assert_ignored(store, "cannot be read")


def test_metal_4_tiles_are_refused_on_other_gpus():
    text = VERSION_1.read_bytes()
    stored = json.loads(text)
    text = json.dumps(stored | {"entries": stored["entries"][3:4]}).encode()
    with pytest.raises(UnusableProfileError, match="its metal4"):
        parse_profile(text, stored["made_for"], NVIDIA)


def test_an_entry_serves_its_own_product_and_range():
    table = {(LINEAR, TokenRange(33, 64)): won(TALL)}

    def is_served(problem):
        return find_tuned(table, problem, APPLE) is not None

    assert [n for n in range(200) if is_served(problem_of(LINEAR, n))] == list(range(33, 65))
    problem = problem_of(LINEAR, 40)
    assert is_served(replace(problem, has_bias=True, x_stride=8192, residual=Residual(4096, 1.0)))
    others = {"rows": 4097, "width": 256, "dtype": torch.float16, "format": FORMATS["q4_0"]}
    for name, value in (*others.items(), ("wide", False)):
        assert not is_served(replace(problem, **{name: value}))


def test_longer_prompts_take_the_last_winner_unless_it_splits_k():
    problem = problem_of(LINEAR, 10_000)
    assert find_tuned({(LINEAR, LAST): won(TALL)}, problem, APPLE).geometry == TALL
    assert find_tuned({(LINEAR, LAST): won(replace(TALL, splits=2))}, problem, APPLE) is None


@pytest.mark.parametrize("product", [MOE, GROUPED], ids=lambda product: product.kind)
def test_a_wave_gets_the_resident_products_geometry(product):
    table = {(product, r): won(candidates_for(product, r, APPLE)[-1]) for r in TOKEN_RANGES}
    for tokens in (1, 2, 7, 100, 1024, 9000):
        resident = problem_of(product, tokens)
        matrices = tuple(replace(matrix, slots=Slots(3, 1 << 20)) for matrix in resident.matrices)
        chunk = replace(resident.choices, tokens=min(tokens, 5))
        wave = WaveProblem(chunk, product.dtype, 1024, 8, matrices, False, all_tokens=tokens)
        assert find_tuned(table, wave, APPLE) is find_tuned(table, resident, APPLE) is not None


@pytest.mark.parametrize("timed_with", [None, "staged"])
@pytest.mark.parametrize("now", [None, "staged", "direct"])
def test_a_tile_is_used_only_under_the_metal_4_verdict_that_it_was_timed_with(
    store, timed_with, now
):
    tile = replace(TALL, rows=32, units=timed_with) if timed_with else TALL
    store.add({(LINEAR, ONE): won(SLIM, timed_with), (LINEAR, LAST): won(tile, timed_with)})
    self_test = SelfTest(None, SimpleNamespace(chip=store.gpu), store)
    self_test.units.mode_for, self_test.fault = lambda _: now, lambda *_: ""
    token, prompt = problem_of(LINEAR, 1), problem_of(LINEAR, 1000)
    expected = (
        tile if now == timed_with else own_geometry(LINEAR, 1000, APPLE_TENSOR.get(now, APPLE))
    )
    assert self_test.vetted_plan(dense.Linear, prompt) is plan_for(prompt, APPLE, expected)
    assert self_test.vetted_plan(dense.Linear, token) is plan_for(token, APPLE, SLIM)
