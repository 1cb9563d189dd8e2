"""The simulator computes rightly, and each of its checks fires beside a control that passes."""

import ctypes
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.doubles import simulator
from tests.doubles.simulator import CompileError, KernelFault, MissingToolError, compile_kernel
from tests.doubles.simulator.subset_cases import CASES
from tests.support.tools import missing

pytestmark = pytest.mark.slow

DTYPES = {"float": torch.float32, "half": torch.float16, "bfloat": torch.bfloat16}
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SIMD_BARRIER = "simdgroup_barrier(mem_flags::mem_threadgroup);"


@pytest.fixture(autouse=True)
def _require_tools():
    if sys.platform != "linux":
        pytest.skip("the simulator needs Linux")
    if absent := simulator.missing_tools():
        missing(" and ".join(absent))


def source_of(body, element="float"):
    """A kernel whose body starts on line 11, with the parameters p.a and p.b."""
    return f"""#include <metal_stdlib>
using namespace metal;
struct Params {{ long a; long b; }};
inline float total(float value) {{ return simd_sum(value); }}
template <typename T>
kernel void probe(const device T* x [[buffer(0)]], device float* y [[buffer(1)]],
                  constant Params& p [[buffer(2)]], uint i [[thread_position_in_grid]],
                  uint group [[threadgroup_position_in_grid]],
                  uint simdgroup [[simdgroup_index_in_threadgroup]],
                  uint lane [[thread_index_in_simdgroup]]) {{
  {body}
}}
template [[host_name("probe")]] [[kernel]] decltype(probe<{element}>) probe<{element}>;
"""


def run(body, *, x=None, y=None, a=0, b=0, element="float", groups=1, threads=64, **options):
    x = torch.arange(256.0) if x is None else x
    y = torch.zeros(groups * threads) if y is None else y
    pipeline = compile_kernel(source_of(body, element), "probe")
    pipeline.run(groups, threads, [x, y], [a, b], **options)
    return y


def faults(pattern):
    return pytest.raises(KernelFault, match=f"(?s){pattern}")


def integers(*shape, dtype=torch.float32):
    """Small enough that every type holds them, and their sums are exact in any order."""
    return torch.randint(-100, 100, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


class TestResults:
    @pytest.mark.parametrize("threads", [64, 40])
    def test_reductions_stay_within_a_simdgroup(self, threads):
        x = integers(threads) - 100
        y = run("y[i] = p.a ? simd_max(x[i]) : simd_sum(x[i]);", x=x, threads=threads)
        assert y.tolist() == [part.sum() for part in x.split(32) for _ in part]
        y = run("y[i] = p.a ? simd_max(x[i]) : simd_sum(x[i]);", x=x, threads=threads, a=1)
        assert y.tolist() == [part.max() for part in x.split(32) for _ in part]

    def test_successive_shuffles_do_not_overwrite_each_other(self):
        y = run("y[i] = simd_shuffle_xor(simd_shuffle_xor(x[i], 1), 20);")
        assert y.tolist() == [i ^ 21 for i in range(64)]

    @pytest.mark.parametrize("element", DTYPES)
    @pytest.mark.parametrize("transpose", [0, 1])
    def test_matrix_product(self, element, transpose):
        body = """simdgroup_matrix<T, 8, 8> left, right;
          simdgroup_matrix<float, 8, 8> sums = make_filled_simdgroup_matrix<float, 8>(0.5f);
          simdgroup_load(left, x, 24);
          simdgroup_load(right, x + 2, 24, ulong2(8, 1), p.a != 0);
          simdgroup_multiply_accumulate(sums, left, right, sums);
          simdgroup_store(sums, y, 10, ulong2(0, 0), p.a != 0);"""
        x, y = integers(9, 24, dtype=DTYPES[element]), torch.zeros(8, 10)[:, :8]
        run(body, x=x, y=y, a=transpose, element=element, threads=32)
        left, right = x[:8, :8].float(), x[1:, 10:18].float()
        assert torch.equal(y, ((left @ right.T).T if transpose else left @ right) + 0.5)

    @pytest.mark.parametrize("element", ["half", "bfloat"])
    def test_casts_round_as_torch_does(self, element):
        ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]
        x = torch.cat([torch.tensor([*ties, 1e-7, 7e4]), torch.linspace(-3, 3, 58)])
        y = run(f"y[i] = float({element}(x[i]));", x=x)
        assert torch.equal(y, x.to(DTYPES[element]).float())

    def test_half_arithmetic_rounds_at_every_step(self):
        body = "const half large = half(x[0]); y[i] = large + half(x[1]) - large;"
        assert run(body, x=torch.tensor([1024.0, 1.0])).all()
        assert not run(body, x=torch.tensor([2048.0, 1.0])).any()

    def test_vectors_and_maths(self):
        body = """const float4 v = float4(uint4(1, 2, 3, 4));
          y[0] = v.x + 10.0f * v[p.a];
          y[1] = as_type<half2>(0xC0003C00u).y;
          y[2] = fma(v, v, float4(0.5f)).w;
          y[3] = select(1.0f, 2.0f, p.a == 2);
          y[4] = min(p.a, -5L) * max(ushort(3), ushort(7));
          y[5] = fabs(-x[3]) + abs(-4) + max(NAN, 1.0f);"""
        y = run(body, y=torch.zeros(6), a=2, threads=1)
        assert y.tolist() == [31, -2, 16.5, 2, -35, 8]

    def test_positions_in_three_dimensions(self):
        source = """#include <metal_stdlib>
          kernel void where(device int* y [[buffer(0)]], uint3 at [[thread_position_in_grid]],
                            uint3 group [[threadgroup_position_in_grid]],
                            ushort3 within [[thread_position_in_threadgroup]],
                            ushort index [[thread_index_in_threadgroup]]) {
            device int* out = y + 7 * ((at.z * 9 + at.y) * 8 + at.x);
            for (int i = 0; i < 3; ++i) out[i] = group[i], out[3 + i] = within[i];
            out[6] = index;
          }"""
        out = torch.zeros(4, 9, 8, 7, dtype=torch.int32)
        compile_kernel(source, "where").run((2, 3, 2), (4, 3, 2), [out])
        assert out.view(-1, 7).tolist() == [
            [x // 4, y // 3, z // 2, x % 4, y % 3, z % 2, x % 4 + 4 * (y % 3) + 12 * (z % 2)]
            for z in range(4)
            for y in range(9)
            for x in range(8)
        ]

    def test_memory_that_was_never_written_is_nan(self):
        body = """threadgroup float shared[1];
          float mine[2];
          mine[p.a] = 1.0f;
          y[2 * i] = shared[0], y[2 * i + 1] = mine[p.b];
          shared[0] = 1.0f;"""
        y = run(body, y=torch.zeros(4), b=1, groups=2, threads=1)
        assert y.isnan().all()
        assert y.view(torch.int32)[::2].tolist() == [-1, -1]


class TestBuffers:
    def test_one_tensor_twice_is_one_memory(self):
        both = torch.ones(2)
        run("y[0] += 2.0f; y[1] = x[0];", x=both, y=both, threads=1)
        assert both.tolist() == [3, 3]

    def test_an_empty_tensor_can_be_bound_but_not_read(self):
        body = "y[i] = p.a ? x[0] : 1.0f;"
        assert run(body, x=torch.empty(0, 4)).all()
        with faults("AddressSanitizer"):
            run(body, x=torch.empty(0, 4), a=1)

    def test_offsets_beyond_32_bits(self):
        stride = 3 << 29
        x = torch.empty(3 * stride + 1, dtype=torch.uint8)[::stride]
        x.copy_(torch.tensor([5, 6, 7, 8]))
        body = "y[i] = x[p.b ? i * uint(p.a) : i * ulong(p.a)];"
        assert run(body, x=x, a=stride, element="uchar", threads=4).tolist() == [5, 6, 7, 8]
        with faults("buffer 0"):
            run(body, x=x, a=stride, b=1, element="uchar", threads=4)

    def test_only_the_view_is_written_back(self):
        whole = torch.zeros(3, 5)
        run("y[i / 2 * 5 + i % 2] = 1.0f + i;", y=whole[1:, 2:4].T, threads=4)
        assert whole.tolist() == [[0, 0, 0, 0, 0], [0, 0, 1, 2, 0], [0, 0, 3, 4, 0]]

    @pytest.mark.parametrize("start", [0, 3])
    @pytest.mark.parametrize(("inside", "outside"), [(0, -1), (4, 5), (16, 15), (20, 21)])
    def test_a_read_one_byte_outside_a_view(self, start, inside, outside):
        x = torch.ones(2, 16, dtype=torch.uint8)[:, start : start + 5]
        assert run("y[i] = x[p.a];", x=x, a=inside, element="uchar").all()
        with faults(f"byte {outside} of buffer 0"):
            run("y[i] = x[p.a];", x=x, a=outside, element="uchar")

    def test_a_write_past_the_end_changes_nothing(self):
        y = torch.zeros(63)
        with faults("byte 252 of buffer 1.*thread 63.*WRITE"):
            run("y[i] = 1.0f;", y=y)
        assert not y.any()
        assert run("y[i] = 1.0f;", y=y, threads=63).all()

    def test_a_write_to_a_const_buffer(self):
        body = "(p.a ? (device float*)x : y)[i] = 1.0f;"
        assert run(body).all()
        with faults("buffer 0.*WRITE"):
            run(body, a=1)

    def test_a_read_past_the_end_whose_value_is_dropped(self):
        body = "const float value = x[i]; if (i < p.a) y[i] = value;"
        run(body, x=torch.ones(64), a=60)
        with faults("byte 240 of buffer 0"):
            run(body, x=torch.ones(60), a=60)

    @pytest.mark.parametrize("load", ["float4(*wide).w", "wide->w", "wide[0][3]"])
    def test_a_misaligned_wide_load(self, load):
        body = f"auto wide = reinterpret_cast<const device float4*>(x); y[i] = {load};"
        x = torch.arange(8.0)
        assert run(body, x=x[4:])[0] == 7
        with faults("misaligned"):
            run(body, x=x[2:])


class TestArrays:
    @pytest.mark.parametrize("space", ["thread", "threadgroup"])
    @pytest.mark.parametrize("access", ["cells[p.a]", "first[p.a]"])
    @pytest.mark.parametrize("index", [-1, 5])
    def test_an_index_out_of_range(self, space, access, index):
        body = f"""{space} float cells[5];
          {space} float* first = cells;
          for (long j = 0; j < p.b; ++j) cells[j] = x[j];
          y[0] = {access};"""
        assert run(body, a=4, b=5, threads=1) == 4
        with faults("out of bounds|stack-buffer"):
            run(body, a=index, b=5, threads=1)

    def test_an_index_that_stays_inside_the_outer_array(self):
        body = "float cells[2][4] = {}; y[i] = cells[0][p.a];"
        run(body, a=3)
        with faults("index 4 out of bounds"):
            run(body, a=4)

    def test_threadgroup_memory_is_aligned_only_as_declared(self):
        body = "threadgroup half cells[8]; y[i] = reinterpret_cast<threadgroup uint4*>(cells)->x;"
        run(f"alignas(16) {body}")
        with faults("misaligned"):
            run(body)


class TestBarriers:
    SWAP = """threadgroup float cells[64];
      for (int round = 0; round < 2; ++round) {{
        cells[i] = x[64 * round + i];
        {}
        y[i] += cells[i ^ p.a];
        {}
      }}"""

    @pytest.mark.parametrize(("barrier", "partner"), [(BARRIER, 32), (SIMD_BARRIER, 1)])
    def test_a_removed_barrier(self, barrier, partner):
        y = run(self.SWAP.format(barrier, barrier), a=partner)
        assert y.tolist() == [64 + 2 * (i ^ partner) for i in range(64)]
        name = barrier.partition("(")[0]
        for barriers in [(barrier, ""), ("", barrier)]:
            with faults(f"^forward schedule: race.*no {name}"):
                run(self.SWAP.format(*barriers), a=partner)

    @pytest.mark.parametrize(
        ("too_weak", "partner"),
        [
            (SIMD_BARRIER, 32),
            ("threadgroup_barrier(mem_flags::mem_device);", 32),
            ("y[i] = simd_sum(1.0f);", 1),
        ],
    )
    def test_a_wait_that_does_not_order_the_memory(self, too_weak, partner):
        with faults("race"):
            run(self.SWAP.format(too_weak, BARRIER), a=partner)

    @pytest.mark.parametrize(("schedule", "last"), [("forward", 63), ("reverse", 0)])
    def test_a_write_races_with_readers_that_its_own_reads_followed(self, schedule, last):
        body = "threadgroup float cell; y[i] = cell; {} if (i == p.a) cell = 1.0f;"
        run(body.format(BARRIER), a=last, schedule=schedule)
        with faults("a write after a read.*no threadgroup_barrier"):
            run(body.format(SIMD_BARRIER), a=last, schedule=schedule)

    def test_a_matrix_store_is_no_barrier(self):
        body = """threadgroup float cells[64];
          simdgroup_store(make_filled_simdgroup_matrix<float, 8>(1.0f), cells); {}
          y[i] = cells[i];"""
        assert run(body.format(SIMD_BARRIER), threads=32).all()
        with faults("race"):
            run(body.format(""), threads=32)

    @pytest.mark.parametrize("writer", ["i < 2", "i == 0 || i == 32", "i == 0 || i == 64"])
    def test_a_race_in_device_memory_shows_between_schedules(self, writer):
        body = f"if ({writer}) y[0] = 1.0f + i;"
        assert run(body, groups=2, schedule="forward")[0] > 1
        assert run(body, groups=2, schedule="reverse")[0] == 1
        with faults("depends on the schedule"):
            run(body, groups=2)

    @pytest.mark.parametrize(
        "body",
        [
            f"if (i >= p.a) return; {BARRIER}",
            f"if (i < p.a) {{ {BARRIER} }} else {{ {BARRIER} }}",
            f"for (uint j = 0; j < (i < p.a ? 1 : 2); ++j) {BARRIER}",
        ],
    )
    @pytest.mark.parametrize("boundary", [16, 32])
    def test_a_divergent_threadgroup_barrier(self, body, boundary):
        run(body, a=64)
        with faults("divergent.*threadgroup_barrier on line 11"):
            run(body, a=boundary)

    @pytest.mark.parametrize(
        "body",
        [
            "if (i >= p.a) return; y[i] = simd_sum(x[i]);",
            "y[i] = i < p.a ? simd_sum(x[i]) : simd_sum(x[i]);",
            "y[i] = i < p.a ? total(x[i]) : total(x[i]);",
            f"if (i < p.a) {SIMD_BARRIER}",
            "simdgroup_float8x8 m; if (i < p.a) simdgroup_load(m, x);",
            "simdgroup_float8x8 m; simdgroup_load(m, x + (i < p.a));",
            "y[i] = simd_shuffle_xor(x[i], i < p.a ? 1 : 2);",
        ],
    )
    def test_simdgroups_may_diverge_but_not_lanes(self, body):
        run(body, a=32)
        with faults("divergent|non-uniform"):
            run(body, a=16)


class TestLimits:
    def test_threads(self):
        assert run("y[i] = 1.0f;", threads=256).all()
        with faults("more than 256 threads"):
            run("y[i] = 1.0f;", threads=257)

    def test_threadgroup_memory(self):
        body = "threadgroup float first[4096]; threadgroup T second[{} * 2];"
        run(body.format(2048))
        with faults("32776 bytes of threadgroup memory"):
            run(body.format(2049))

    def test_a_matrix_needs_a_whole_simdgroup(self):
        run("simdgroup_float8x8 m; simdgroup_load(m, x);", threads=32)
        with faults("whole simdgroup"):
            run("simdgroup_float8x8 m; simdgroup_load(m, x);", threads=48)

    @pytest.mark.parametrize(
        ("groups", "tensors", "params", "message"),
        [
            (1, 2, 0, "buffer 2 is not bound"),
            (1, 2, 1, "buffer 2 holds 8 bytes.*needs 16"),
            (1, 2, 513, "4104 bytes of parameters"),
            (1, 31, 2, "32 buffers"),
            (0, 2, 2, "grid is empty"),
            ((1, 65536, 1), 2, 2, "65535"),
        ],
    )
    def test_launches(self, groups, tensors, params, message):
        pipeline, y = compile_kernel(source_of("y[i] = 1.0f;"), "probe"), torch.zeros(4)
        pipeline.run(1, 1, [y] * 30, [0] * 512)
        with faults(message):
            pipeline.run(groups, 1, [y] * tensors, [0] * params)

    def test_a_kernel_that_never_ends(self):
        body = "while (simd_sum(x[i]) != p.a) {}"
        run(body, threads=1)
        with faults("did not finish in 1 s"):
            run(body, a=1, threads=1, timeout=1)


class TestCompiling:
    @pytest.mark.parametrize("case", CASES.values(), ids=CASES)
    def test_invalid_metal_is_rejected(self, case):
        compile_kernel(case.source.replace("@", case.valid), "probe")
        with pytest.raises(CompileError, match=case.message):
            compile_kernel(case.source.replace("@", case.invalid), "probe")

    @pytest.mark.parametrize("mistake", ["double d;", "unknown();", "float* q;"])
    def test_errors_give_the_line(self, mistake):
        body = '_Pragma("clang loop unroll(full)") for (;;) {}\nthreadgroup float\nc[2];'
        with pytest.raises(CompileError, match=r"shader\.metal:34:"):
            compile_kernel(source_of(body + "\n" * 21 + mistake), "probe")

    def test_an_unknown_name(self):
        with pytest.raises(CompileError, match=r"no kernel is named 'other'.*probe"):
            compile_kernel(source_of(""), "other")

    def test_missing_clang(self, monkeypatch):
        monkeypatch.setattr(shutil, "which", lambda name: None)
        assert "clang-19" in simulator.missing_tools()
        with pytest.raises(MissingToolError, match="clang-19"):
            compile_kernel(source_of(""), "probe")

    def test_concurrent_compiles_build_once(self, monkeypatch, tmp_path):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        with ThreadPoolExecutor(3) as pool:
            inodes = pool.map(
                lambda _: compile_kernel(source_of(""), "probe").library.stat().st_ino, range(3)
            )
            assert len(set(inodes)) == 1
        assert len(list(tmp_path.rglob("*.so"))) == 1


def test_the_scheduler_runs_in_this_process_without_sanitizers():
    body = "if (i < p.a) y[i] = float(bfloat(simd_sum(x[i])));"
    library = bytes(compile_kernel(source_of(body), "probe", sanitize=False).library)
    launch = ctypes.CDLL(simulator.scheduler_library()).metal_sim_launch
    launch.restype = ctypes.c_char_p

    def sum_below(limit):
        tensors = [torch.ones(64), torch.zeros(64), torch.tensor([limit, 0])]
        pointers = (ctypes.c_void_p * 3)(*(tensor.data_ptr() for tensor in tensors))
        lengths = (ctypes.c_uint64 * 3)(*(tensor.nbytes for tensor in tensors))
        extent = ctypes.c_uint32 * 3
        fault = launch(library, pointers, lengths, 3, extent(2, 1, 1), extent(32, 1, 1), 0)
        return fault or tensors[1].tolist()

    assert b"divergent" in sum_below(16)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sum_below, [64] * 40)) == [[32] * 64] * 40
