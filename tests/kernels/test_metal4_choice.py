"""When a Mac takes the matmul2d path, and when it keeps to simdgroup matrices."""

import pytest

from tests.support.fresh_mac import each_route, fresh_mac, warnings_of
from torch_metalq._device import matrix_units

pytestmark = pytest.mark.slow

run = fresh_mac

# The clock is the one thing that the fake device cannot stand in for.
ON_A_NEW_MAC = """
from torch_metalq._device import device_for, matrix_units, present_device
matrix_units._darwin_version = lambda: (25, 2, 0)
real_gate, chip = matrix_units.why_unavailable, "Apple M5"
matrix_units.why_unavailable = lambda _: real_gate(chip)
matrix_units._TOKENS, matrix_units._SIZE, matrix_units._ROUNDS = 16, 256, 1
timings, real_clock = [], matrix_units._best_seconds

def take(**seconds):
    def clock(device, calls):
        timings.append(real_clock(device, calls))
        return {mode: seconds.get(mode, 1.0) for mode in calls}
    matrix_units._best_seconds = clock

def units_of(work):
    runtime, seen = device_for(present_device("mps")).backend.runtime, []
    launch = runtime.launch
    runtime.launch = lambda plan, operands: (seen.append(plan), launch(plan, operands))
    work(19)
    del runtime.launch
    (units,) = {k.arguments[0] for k in seen[-1].kernels if k.family.endswith("qmm")}
    return units

WRONG_SUMS = replacing("= sums[i];", "= 2 * sums[i];")
"""


@pytest.fixture
def on_a_new_mac(run):
    return lambda *lines, **settings: run(ON_A_NEW_MAC + "\n".join(lines), **settings)


@each_route
def test_the_fastest_mode_is_used_and_remembered(on_a_new_mac, route):
    program = (
        "take(staged=0.7, direct=0.5); print(units_of(linear))",
        "take(staged=0.5, direct=0.7); print(units_of(moe))",
        "print([len(seconds) for seconds in timings])",
    )
    for timed in ("[3, 3]", "[]"):
        printed = on_a_new_mac(*program, strict=True, mps_route=route).stdout
        assert printed == f"DirectTensors\nStagedTensors\n{timed}\n"


@pytest.mark.parametrize(
    ("fault", "seconds", "finding", "warns"),
    [
        ("'Tensors', compile_error='no such header'", 0.1, "no such header", False),
        ("'Tensors', edit=WRONG_SUMS", 0.1, "failed its self-test", True),
        ("'^$'", 1.2, "right, at 0.83x", False),
        ("'^$'", 0.99, "right, at 1.01x", False),
    ],
)
def test_a_mode_that_fails_or_is_no_faster_is_left_out(
    on_a_new_mac, fault, seconds, finding, warns
):
    result = on_a_new_mac(
        f"take(staged={seconds}, direct={seconds})",
        f"with inject({fault}): print(units_of(linear), units_of(moe))",
        "print(device_for(present_device('mps'))._self_test.units.describe([torch.float32]))",
    )
    assert result.stdout.startswith("SimdgroupMatrices SimdgroupMatrices\n")
    assert result.stdout.count("float32: not used") == 2
    assert result.stdout.count(finding) == 4
    assert bool(warnings_of(result)) == warns


@pytest.mark.parametrize(
    ("route", "after"), [("bridge", 0), ("bridge", 4), ("compile_shader", 0)], ids=str
)
def test_an_aborted_check_or_timing_leaves_no_verdict(on_a_new_mac, route, after):
    aborted = on_a_new_mac(
        "device_for(present_device('mps')).backend",
        f"with fake_mps.aborting(after={after}): linear(19)",
        mps_route=route,
        fails=route == "bridge",
    )
    assert ("GPU Timeout" if route == "bridge" else "leaves out its staged") in aborted.stderr
    program = "take(staged=0.5); print(units_of(linear))"
    assert on_a_new_mac(program, strict=True, mps_route=route).stdout == "StagedTensors\n"


def test_one_modes_fault_leaves_the_other_in_use(on_a_new_mac):
    result = on_a_new_mac(
        "take(staged=0.7, direct=0.1)",
        "with inject('DirectTensors', edit=WRONG_SUMS): print(units_of(linear))",
    )
    assert result.stdout == "StagedTensors\n"


def test_each_further_kernel_tests_itself_too(on_a_new_mac):
    result = on_a_new_mac(
        "take(staged=0.7)",
        "with inject('Tensors.*Q4_0', edit=WRONG_SUMS): print(units_of(linear))",
    )
    assert result.stdout == "SimdgroupMatrices\n"
    assert "StagedTensors" in warnings_of(result)[0]


def test_an_older_mac_or_the_setting_compiles_none_of_it(on_a_new_mac):
    # The probe of subnormal halves comes first.
    loaded = "device_for(present_device('mps')).backend; before = counters()"
    program = (
        "take(staged=0.1)",
        loaded,
        "print(units_of(linear), (counters() - before).compiles)",
    )
    older = "matrix_units._darwin_version = lambda: (25, 1, 0)"
    assert on_a_new_mac(older, *program).stdout == "SimdgroupMatrices 1\n"
    assert on_a_new_mac("chip = 'Apple M4 Max'", *program).stdout == "SimdgroupMatrices 1\n"
    assert on_a_new_mac(*program, metal4=0).stdout == "SimdgroupMatrices 1\n"
    assert "METAL4 must be 0 or 1" in on_a_new_mac(*program, metal4="maybe", fails=True).stderr


@pytest.mark.parametrize(
    ("chips", "has_units"),
    [
        (["Apple M5", "Apple M5 Max", "Apple M6 Pro", "Apple M10", "Apple A19 Pro"], True),
        (["Apple M1", "Apple M4 Max", "Apple A18 Pro", "Apple Paravirtual device"], False),
    ],
)
def test_the_chip_decides_unless_the_setting_does(chips, has_units, monkeypatch):
    monkeypatch.setattr(matrix_units, "_darwin_version", lambda: (25, 2, 0))
    for setting, is_tried in {"": has_units, "1": True, "0": False}.items():
        monkeypatch.setenv("TORCH_METALQ_METAL4", setting)
        assert {matrix_units.why_unavailable(chip) is None for chip in chips} == {is_tried}
