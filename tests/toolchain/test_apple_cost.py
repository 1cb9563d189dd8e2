"""The parts of `make apple-cost` that need no toolchain."""

import json

import pytest
import torch

from scripts.apple_cost.__main__ import parse, select
from scripts.apple_cost.every_plan import SWEEPS
from scripts.apple_cost.listing import Instruction, longest_inner_loop, main_code, totals_of
from scripts.apple_cost.prices import budget, price
from scripts.apple_cost.products import plan_product
from scripts.apple_cost.report import Compiled, product_row, to_json
from scripts.apple_cost.translate import to_cpp
from torch_metalq import FORMATS
from torch_metalq._base.settings import source_dir
from torch_metalq._plan.launch import Kernel

# In Mesa's layout: an earlier shader, then a body with a loop, and its preamble.
LISTING = """shader: MESA_SHADER_COMPUTE
   0: 8800           stop
shader: MESA_SHADER_COMPUTE
   stop
   0: 6200           ldimm r0, 0
   6: 3a81           ffma r0, $r1, ^r2, r0
   e: 2e00           shr r1, r1, 4
  16: 00c0           jmp_any -16
  1c: 8800           stop
   0: 3a81           fmul r0, r1, r2
   8: 8800           stop
CS shader: 5 instrs, 3 alu, 3 fscib, 4 ic, 30 code size, 135 gprs, 140 uniforms, 0 scratch, \
768 threads, 1 loops, 7:9 spills:fills, 2 preamble inst
"""
FMA, SHIFT, CONVERSION = "ffma r0, r1, r2, r0", "shr r1, r1, 4", "u16_to_f r1, r2l"


def code(*lines):
    """Each instruction takes two bytes."""
    return [Instruction(2 * i, *line.split(" ", 1)) for i, line in enumerate(lines)]


def planned(layer, format, tokens):
    return plan_product(layer, FORMATS[format], torch.float16, tokens)


def test_a_listing_gives_the_last_body_and_its_totals():
    totals, loop = Compiled.from_listing(LISTING)
    assert (totals.registers, totals.spills, totals.code_bytes) == (135, 7, 30)
    assert [str(each).split(maxsplit=1) for each in loop] == [
        ["ffma", "r0, r1, r2, r0"],
        ["shr", "r1, r1, 4"],
        ["jmp_any", "-16"],
    ]


@pytest.mark.parametrize("read", [main_code, totals_of])
def test_a_listing_that_was_cut_short_is_refused(read):
    with pytest.raises(ValueError, match="Mesa printed no"):
        read(LISTING.partition("  1c:")[0])


def test_an_opcode_that_only_mesa_has_a_price_for_is_noticed():
    with pytest.raises(ValueError, match=r"Mesa counts \[3, 4\] cycles, but .* \[2, 4\]"):
        Compiled.from_listing(LISTING.replace("ffma", "unheard_of"))


def test_the_longest_loop_that_holds_no_other_is_found():
    short, long = (FMA, "jmp_any -2"), (SHIFT, SHIFT, "jmp_any -4")
    nest = code(FMA, *short, *long, "jmp_any -12")
    assert longest_inner_loop(nest) == nest[3:6]
    assert longest_inner_loop(code(FMA, "jmp_any 4", FMA)) == []


@pytest.mark.parametrize(
    ("lines", "cycles"),
    [
        ([FMA] * 5, 5),
        ([FMA, SHIFT, SHIFT], 8),
        ([FMA] * 9 + [SHIFT], 10),
        ([FMA, CONVERSION], 4),
        ([FMA] * 9 + [CONVERSION], 10),
        (["load r4, dr24, 0, i32, x, a", "wait a", FMA], 1),
        (["iadd r3, r1, 8", "lload r4, r3l, 0, i32, x"], 0),
        (["iadd r3, r1, 8", "mov r3, r1", "lload r4, r3l, 0, i32, x"], 2),
    ],
)
def test_code_costs_what_its_busier_unit_takes(lines, cycles):
    assert price(code(*lines), has_matrices=False).cycles == cycles


def test_a_matrix_product_is_priced_in_place_of_its_stand_in():
    stand_ins = code(*[FMA, FMA, "log2 r0, r0"] * 2)
    assert price(stand_ins, has_matrices=True) == ({"matrix": 2}, 32, 0)
    assert price(stand_ins, has_matrices=False).cycles == 8


def test_the_budget_is_that_of_an_m1_pro():
    lane_cycles_a_second, bytes_a_second = 16 * 128 * 1.296e9, 200e9
    expected = lane_cycles_a_second / bytes_a_second * 18 / 32
    assert budget(FORMATS["q4_0"]) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize(
    ("layer", "format", "tokens", "family", "weights", "passes"),
    [
        ("dense", "q4_0", 1, "qmv", 64, 1),
        ("dense", "q4_k", 1, "qmv", 128, 1),
        ("dense", "iq2_xxs", 1, "qmv", 128, 1),
        ("dense", "f16", 1, "qmv", 16, 1),
        ("dense", "q4_k", 4, "qmv", 64, 1),
        ("dense", "q4_k", 8, "qmv", 32, 1),
        ("dense", "q4_k", 16, "qmm", 32, 1),
        ("dense", "q4_k", 512, "qmm", 16, 16),
        ("expert", "q4_k", 4, "gather_qmv", 128, 1),
        ("expert", "q4_k", 16, "gather_qmv", 128, 2),
        ("expert", "q4_k", 512, "gather_qmm", 16, 2),
    ],
)
def test_the_work_of_a_turn_follows_the_plan(layer, format, tokens, family, weights, passes):
    found = planned(layer, format, tokens)
    assert (found.kernel.family, found.weights_per_turn, found.passes) == (family, weights, passes)


def test_a_row_counts_every_pass_and_refuses_a_loop_that_is_too_short():
    product, totals = planned("dense", "q4_k", 4)._replace(passes=2), totals_of(LISTING)
    row = product_row(product, Compiled(totals, code(*[FMA] * 320)))
    assert (row["cycles"], row["turn"]) == (10, {"float": 320})
    report = {"mesa": "26", "products": [row, row], "kernels": []}
    assert json.loads(to_json(report)) == report
    with pytest.raises(ValueError, match="255 float operations, and a turn needs 256"):
        product_row(product, Compiled(totals, code(*[FMA] * 255)))


def test_a_plain_run_takes_every_format_and_kernel_family():
    products, others = select(parse([]))
    assert {each.format.name for each in products if each.weights_per_turn} == set(FORMATS)
    families = {kernel.family for kernel in [*(p.kernel for p in products), *dict(others)]}
    assert families == {path.stem for path in source_dir("shaders").glob("*.metal")}


def test_the_options_narrow_a_run():
    options = ["--format", "q6_k", "--kernel", "qmm", "route", "--dtype", "bfloat16"]
    products, others = select(parse(options))
    assert {each.format.name for each in products} == {"q6_k"}
    assert [each.tokens for each in products if each.layer == "dense"] == [8, 16, 512]
    assert {(kernel.family, dtype) for kernel, dtype in others} == {("route", torch.bfloat16)}


def test_a_search_for_spills_takes_both_forms_and_the_tuners_tiles():
    def instances(sweep):
        return " ".join(k.instance for k in SWEEPS[sweep](FORMATS["q4_k"], torch.bfloat16))

    planned_ones = instances("planned")
    assert all(form in planned_ones for form in ("<ByHalves<Q4_K>", "<Q4_K", "gated_qmv", "gather"))
    assert "32, 128, 32, 32, 32" in instances("tunable")
    assert "32, 128, 32, 32, 32" not in planned_ones


@pytest.mark.parametrize("option", ["--format", "--kernel", "--dtype", "--tokens"])
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        parse([option, "0"])
    assert f"argument {option}" in capsys.readouterr().err


def test_a_position_that_the_entry_point_cannot_supply_is_refused():
    text = "kernel void copy(device float* y [[buffer(0)]], uint i [[thread_index_in_{}]]) {{}}"
    kernel = Kernel("copy", ("float",), 64)
    assert "get_local_id(0)) % 64)" in to_cpp(text.format("threadgroup"), kernel)
    with pytest.raises(ValueError, match="neither a buffer nor a known position"):
        to_cpp(text.format("quadgroup"), kernel)
