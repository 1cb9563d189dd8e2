"""What happens on an Apple GPU when the bridge, the compiler or a kernel lets us down."""

import re

import pytest

from tests.support.fresh_mac import each_route, fresh_mac, warnings_of

pytestmark = pytest.mark.slow

run = fresh_mac


def test_without_the_bridge_compile_shader_serves_after_one_warning(run):
    program = """
        native_libraries.load_library = without_the_bridge
        for tokens in (1, 3, 19, 1):
            linear(tokens), moe(tokens)
        assert mq.backend("mps") == "metal" and not hasattr(torch.ops._metalq_bridge, "launch")
    """
    (warning,) = warnings_of(run(program))
    assert re.search("using torch.mps.compile_shader.*no compiler today", warning)
    assert "TORCH_METALQ_STRICT is set" in run(program, strict=True, fails=True).stderr
    assert "is bridge, but" in run(program, mps_route="bridge", fails=True).stderr
    assert not warnings_of(run(program, strict=True, mps_route="compile_shader"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [("mps_route", "must be bridge or compile_shader"), ("commit_interval", "number of launches")],
)
def test_a_bad_setting_is_named(run, setting, message):
    assert message in run("linear()", fails=True, **{setting: "-3"}).stderr


def test_the_commit_interval_is_a_setting(run):
    program = """
        layer = mq.QuantLinear(64, 64, format="q4_0", device="mps").requires_grad_(False)
        y = layer(torch.ones(1, 64, device="mps"))
        before = counters()
        for _ in range(20):
            y = layer(y)
        print((counters() - before).commits)
    """
    assert [run(program, commit_interval=n).stdout for n in (0, 5)] == ["0\n", "4\n"]


FAULTS = {
    "compile_error='too few registers'": "Metal could not compile qmv_Code.*too few registers",
    "max_threads=16": "qmv_Code.* needs 32 threads.*up to 16",
    "edit=WRONG_OFFSET": "qmv_Code.* failed its self-test: a relative error of 0",
    "edit=replacing('row < row_count)', 'row + 1 < row_count)')": "relative error of nan",
}


@each_route
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_gives_way_to_the_next_plan(run, route, fault):
    program = f"""
        with inject("CodeProduct", {fault}):
            for rows in (40, 40, 41):
                linear(rows=rows)
    """
    (warning,) = warnings_of(run(program, mps_route=route))
    assert re.search(f"(?s)using a slower kernel.*{FAULTS[fault]}", warning)


def test_strict_mode_raises_instead(run):
    program = "with inject('CodeProduct', edit=WRONG_OFFSET): linear()"
    assert re.search("(?s)failed its self-test.*STRICT", run(program, True, fails=True).stderr)


def test_without_matrix_units_or_a_sort_prompts_take_the_mat_vecs(run):
    program = """
        with inject("^qmm", compile_error="no matrix units"):
            linear(tokens=19, width=2048)
        with inject("^moe_place", edit=replacing("= int(entry)", "= 0")):
            moe(tokens=19)
    """
    dense, routed = warnings_of(run(program))
    assert re.search("(?s)using a slower kernel.*no matrix units", dense)
    assert re.search("(?s)using a slower kernel.*moe_place.*failed its self-test", routed)


@each_route
def test_with_no_sound_kernel_the_pytorch_decoder_serves(run, route):
    program = """
        packed, ids = random_weight(5, 64, "q4_0"), torch.tensor([4, 1])
        with inject(".", compile_error="the compiler is down"):
            for _ in range(2):
                linear(), moe(3)
                operands = ids.to("mps"), packed.to("mps")
                rows = torch.ops.metalq.embedding(*operands, "q4_0", torch.float32)
                assert torch.equal(rows.cpu(), ggml_decode(packed, "q4_0")[ids])
    """
    warnings = warnings_of(run(program, mps_route=route))
    assert len(warnings) == 3
    assert all(re.search("(?s)reference decoder.*the compiler is down", text) for text in warnings)


def test_a_verdict_is_kept_for_that_chip_system_and_source(run):
    def launches(change=""):
        return int(run(f"{change}\nlinear()\nprint(counters().dispatches)", strict=True).stdout)

    # The probe of subnormal halves, the kernel's self-test, and the product.
    assert [launches(), launches()] == [3, 1]
    assert launches("import platform; platform.version = lambda: 'newer'") == 3
    runtimes = "from torch_metalq._device import metal_runtimes as r, self_test as s\n"
    assert launches(runtimes + "s.metal_source = lambda k: r.metal_source(k) + ' '") == 2
    assert (
        launches(
            runtimes + "mq.backend('mps'); torch.ops._metalq_bridge.device_name = str\n"
            "from torch_metalq import _device; _device._devices.clear()"
        )
        == 3
    )


@each_route
def test_an_aborted_command_buffer_is_never_kept_as_a_verdict(run, route):
    program = """
        x, packed = torch.randn(1, 64).to("mps"), random_weight(40, 64, "q4_0").to("mps")
        mq.backend("mps")
        with fake_mps.aborting():
            try:
                torch.ops.metalq.linear(x, packed, "q4_0")
            except torch.AcceleratorError as error:
                print(error)
        linear()
    """
    result = run(program, mps_route=route)
    # Only the bridge can tell an abort from a wrong result.
    is_told = route == "bridge"
    assert ("GPU Timeout" in result.stdout, not warnings_of(result)) == (is_told, is_told)
    run("linear()", strict=True, mps_route=route)


def test_a_failure_lasts_for_its_process_and_doctor_names_others(run):
    assert warnings_of(run("with inject('CodeProduct', edit=WRONG_OFFSET): linear()"))
    assert not warnings_of(run("linear()"))
    doctor = """
        from tests.support.command import main
        with inject("^(qkv_)?qmm.*bfloat", compile_error="no bfloat matrices"):
            sys.exit(main(["doctor", "--device", "mps", "--format", "q4_0"]))
    """
    report = run(doctor, fails=True).stdout
    assert "backend: metal (the shaders through the Objective-C++ bridge)" in report
    assert report.count("FAILED") == 3
    assert "Metal 4 matmul2d: not used, because it needs macOS 26.2 or later" in report
    assert re.search(r"mps:0, tiled, q4_0, bfloat16: .*no bfloat matrices", report)
    assert not warnings_of(run("linear()"))


def test_the_self_test_leaves_the_callers_state_alone(run):
    run(
        """
        x, packed = torch.randn(1, 64).to("mps"), random_weight(8, 64, "q4_0").to("mps")
        state = torch.get_rng_state()
        torch.set_default_dtype(torch.float16)
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            assert torch.ops.metalq.linear(x, packed, "q4_0").dtype == torch.float32
        assert torch.equal(torch.get_rng_state(), state)
        """,
        strict=True,
    )
