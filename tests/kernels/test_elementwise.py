"""The generated elementwise kernel, word by word against torch in float64, on every target."""

from dataclasses import replace
from math import inf, nan
from random import Random

import pytest
import torch
import torch.nn.functional as F

from tests.support.nvrtc_builds import HOPPER, TURING, CompileOnly, are_binaries
from tests.support.targets import CPU_TARGETS, DEVICES, TARGETS, TEST_ALL, call_on, parametrize
from torch_metalq._device.backends import Backend, ShaderBackend, try_example
from torch_metalq._ops.elementwise import Elementwise, elementwise
from torch_metalq._ops.expression import ARITY, DTYPES, MOST_WORDS
from torch_metalq._plan.profiles import APPLE

CPU = torch.device("cpu")
NATIVE = CPU_TARGETS[0]


def run(target, out, expression, *inputs, reduction=""):
    call = call_on(target.device, "_elementwise", out, expression, reduction, *inputs)
    assert target.backend().run(call).shape == (0,)
    return call.out.cpu()


def blank(shape, dtype=torch.float32):
    return torch.full(shape, 77).to(dtype)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def to_integer(x, dtype):
    """Torch leaves a float that does not fit to the processor."""
    return (x.where(x.abs() < 2.0**63, 0) if x.is_floating_point() else x).long().to(dtype)


FUNCTIONS = {
    **{name: getattr(torch, name) for name in ARITY if hasattr(torch, name)},
    **{name: getattr(F, name) for name in ("silu", "gelu", "softplus")},
    **{name: getattr(torch, f"logical_{name}") for name in ("not", "and", "or")},
    "float32": torch.Tensor.float,
    "float16": lambda x: x.float().half(),
    "bfloat16": lambda x: x.float().bfloat16(),
    "int64": lambda x: to_integer(x, torch.int64),
    "int32": lambda x: to_integer(x, torch.int32),
    "bool": torch.Tensor.bool,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "min": torch.minimum,
    "max": torch.maximum,
}
# Each group shares a kernel.
APPROXIMATE = ["exp log log1p sqrt rsqrt sin cos div", "tanh sigmoid silu softplus pow"]
GELUS = "gelu gelu_tanh"
EXACT = ["int64 int32 bool neg abs not add sub", "mul min max and or", "eq ne lt le gt ge"]
ROUNDING = "float32 float16 bfloat16 floor"

EDGES = [0.0, 1, 2, 3, 0.5, 2.5, 1e-3, 1e-9, 1e-30, 19.9, 20.1, 46, 80, 88.5, 89, 200, 1e30, inf]
TIES = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, 2**31, 2**40, 2**63]
ANGLES = [1000.1, 131071, 1e6 + 0.5, 3.3e7]
INTEGERS = [0, 1, 2, 7, 257, 2049, 2**24 + 1, 2**31, 2**32, 2**53, 2**53 + 1, 2**63 - 1]


def floats():
    spread = torch.randn(20, generator=torch.Generator().manual_seed(0)) * 3
    sizes = torch.tensor(EDGES + TIES + ANGLES)
    return torch.cat([sizes, -sizes, spread, torch.tensor([nan])])


def integers():
    return torch.tensor([*INTEGERS, *(-n for n in INTEGERS), -(2**63)])


def choosing(words):
    """One expression, in which x2 says which word to apply to x0, or to x0 and x1."""
    terms = [f"{'x0' if ARITY[word] == 1 else 'x0 x1'} {word}" for word in words]
    tests = [f"x2 {i} eq {term}" for i, term in enumerate(terms[:-1])]
    return " ".join([*tests, terms[-1], *["where"] * len(tests)])


def each_word(target, group, values, dtype):
    """Yields a word, its results for every pair of the values, and torch's."""
    words = group.split()
    which = torch.arange(len(words), dtype=torch.int32)[:, None, None]
    a, b, which = torch.broadcast_tensors(values[:, None], values, which)
    found = run(target, blank(a.shape, dtype), choosing(words), a, b, which)
    wide = [x[0].double() if x.is_floating_point() else x[0] for x in (a, b)]
    for word, results in zip(words, found, strict=True):
        yield word, results, FUNCTIONS[word](*wide[: ARITY[word]]).to(dtype)


def test_the_groups_hold_every_word():
    assert {*" ".join([*APPROXIMATE, GELUS, *EXACT, ROUNDING]).split(), "where"} == set(ARITY)


@parametrize("target", TARGETS)
@parametrize("group", APPROXIMATE)
def test_functions_have_float32s_precision(target, group):
    for word, found, expected in each_word(target, group, floats(), torch.float32):
        # The absolute part allows for subnormals, and for silu's factor in front of one.
        close = found.isclose(expected, rtol=2e-6, atol=1e-35, equal_nan=True)
        assert close.all(), (word, found[~close], expected[~close])


@parametrize("target", TARGETS)
def test_gelus(target):
    values = floats()
    for _, found, expected in each_word(target, GELUS, values[~values.isinf()], torch.float32):
        torch.testing.assert_close(found, expected, rtol=2e-6, atol=1e-6, equal_nan=True)


@parametrize("target", TARGETS)
@parametrize("group", [*EXACT, ROUNDING])
def test_exact_words_on_floats(target, group):
    for word, found, expected in each_word(target, group, floats(), torch.float32):
        # An Apple GPU may flush a subnormal product.
        assert found.isclose(expected, rtol=0, atol=2.0**-126, equal_nan=True).all(), word


@parametrize("target", TARGETS)
@parametrize("group", [*EXACT, ROUNDING])
def test_exact_words_on_integers(target, group):
    dtype = torch.float32 if group == ROUNDING else torch.int64
    for word, found, expected in each_word(target, group, integers(), dtype):
        assert torch.equal(found, expected), word


@parametrize("target", TARGETS)
def test_literals_and_no_inputs(target):
    for number in (2.0, -0.0, 1e-05, -1.5e22, 0.1, 123456.789, 1e300, 5e-324, inf, -inf, nan):
        found, expected = run(target, blank(()), repr(number)), torch.tensor(number)
        assert_same(found, expected)
        assert number != number or found.signbit() == expected.signbit()
    for number in (0, -1, 2**53 + 1, 2**63 - 1, -(2**63)):
        assert run(target, blank((3,), torch.int64), repr(number)).tolist() == [number] * 3


@parametrize("target", TARGETS)
def test_the_deepest_expression(target):
    # Fifteen choices, each of which is the last operand of the one before.
    pairs = [f"{int(i == 13)} {100 + i}" for i in range(15)]
    expression = " ".join([*pairs, "5 6 add", *["where"] * 15])
    assert len(expression.split()) == MOST_WORDS
    assert run(target, blank((2,), torch.int64), expression).tolist() == [113, 113]


def scattered(shape, dtype, random, may_broadcast=True):
    """Random values in a view with shuffled dimensions, gaps and an offset."""
    order = random.sample(range(len(shape)), len(shape))
    strides, extent = [0] * len(shape), random.choice([1, 1, 3])
    for dim in order if random.random() < 0.6 else reversed(range(len(shape))):
        if not may_broadcast or random.random() < 0.8:
            strides[dim], extent = extent, extent * shape[dim] + random.choice([0, 0, 0, 2])
    generator = torch.Generator().manual_seed(random.getrandbits(31))
    storage = torch.randint(-40, 40, (extent + 3,), generator=generator) / 4
    storage = storage > 0 if dtype == torch.bool else storage.to(dtype)
    return storage.as_strided(shape, strides, random.randrange(4))


SHAPES = [(), (1,), (300,), (7, 1, 37), (130, 2), (2, 3, 5, 9), (3, 0, 2)]
EVERY_INPUT = "x5 x0 x1 mul x2 sub x3 x4 mul where x6 add x7 x0 mul sub"


@parametrize("target", TARGETS)
@parametrize("dtype", DTYPES)
def test_every_dtype_at_any_strides(target, dtype):
    random = Random(str(dtype))
    for shape in random.sample(SHAPES, 3) if target.is_rationed else SHAPES * 5:
        inputs = [scattered(shape, each, random) for each in (*DTYPES, *DTYPES[:2])]
        out = scattered(shape, dtype, random, may_broadcast=False)
        x = [each.double() for each in inputs]
        expected = torch.where(inputs[5], x[0] * x[1] - x[2], x[3] * x[4]) + x[6] - x[7] * x[0]
        # The gaps in the output must stay as they are.
        whole = torch.empty(0, dtype=dtype).set_(out.untyped_storage()).clone()
        whole.as_strided(shape, out.stride(), out.storage_offset()).copy_(expected)
        call = call_on(target.device, "_elementwise", out, EVERY_INPUT, "", *inputs)
        target.backend().run(call)
        assert_same(call.out.as_strided(whole.shape, (1,), 0).cpu(), whole)


@parametrize("target", TARGETS)
def test_the_output_may_be_an_input(target):
    x = torch.randn(40, 50).bfloat16().to(target.device)[1:, ::2]
    expected = (x.cpu().double() * 3 + 1).bfloat16()
    assert_same(run(target, x, "x0 3 mul 1 add", x), expected)


@parametrize("target", TARGETS)
def test_take_is_an_embedding_that_follows_no_bad_index(target):
    ids = torch.tensor([3, 0, -1, 9, 10, 2**32 + 1, -(2**63), 2**63 - 1])
    is_known, shape = ((ids >= 0) & (ids < 10))[:, None], (len(ids), 70)
    for table, missing in ((torch.randn(10, 70).half(), nan), (torch.randint(99, (10, 70)), 0)):
        inputs = table[:, None].expand(10, *shape), ids[:, None].expand(shape)
        expected = F.embedding(ids.clamp(0, 9), table).where(is_known, missing)
        assert_same(run(target, blank(shape, table.dtype), "x1 take0", *inputs), expected)


@parametrize("dtype", DTYPES)
def test_take_is_a_gather_of_any_dtype_on_the_cpu(dtype):
    table, ids = scattered((6, 5, 40), dtype, Random(0)), torch.randint(7, (5, 40)).int()
    missing = torch.full((1, 5, 40), nan if dtype.is_floating_point else 0).to(dtype)
    expected = torch.cat([table, missing]).gather(0, ids[None].long())[0]
    assert_same(run(NATIVE, blank((5, 40), dtype), "x1 take0", table, ids), expected)


@parametrize("target", TARGETS)
@parametrize("reduction", ["sum", "max"])
@parametrize("dtype", [torch.bfloat16, torch.int64])
def test_reductions(target, reduction, dtype):
    random = Random(0)
    for *shape, terms in [(1,), (3, 50, 3), (8,), (2, 2, 3, 2, 9), (5, 64)]:
        table = scattered((4, *shape, terms), dtype, random)
        ids, x = torch.randint(4, (*shape, terms)), scattered((*shape, terms), dtype, random)
        if dtype.is_floating_point and shape:
            x = x.clone()
            x[0, ..., terms // 2] = nan
        # Every term is negative, so a maximum that started from zero would show.
        values = table.double().gather(0, ids[None])[0] * x.double() - 200
        expected = values.sum(-1) if reduction == "sum" else values.amax(-1)
        arguments = (blank(shape, dtype), "x1 take0 x2 mul 200 sub", table, ids, x)
        assert_same(run(target, *arguments, reduction=reduction), expected.to(dtype))


def test_a_large_call_is_shared_among_threads():
    x, y = torch.randn(1001, 1, 300), torch.randn(3, 1)
    found = run(NATIVE, blank((1001, 3, 300)), "x0 x1 mul", *torch.broadcast_tensors(x, y))
    assert_same(found, x * y)


X, IDS = torch.ones(3), torch.zeros(3, dtype=torch.int64)
REFUSALS = [
    ("unknown word ''", X, "", ""),
    ("unknown word ''", X, "x0  neg", "", X),
    ("unknown word ''", X, "x0 ", "", X),
    *((f"unknown word '{w}'", X, w, "") for w in ("erf", "x8", "1.", ".5", "1e5", "-nan", "-")),
    ("no int64 can hold", X, str(2**63), ""),
    ("gives 'add' only 1 of its 2", X, "x0 add", "", X),
    ("gives 'take0' only 0 of its 1", X, "take0", "", X[None]),
    ("leaves 2 values", X, "x0 x0", "", X),
    ("leaves 40 values", X, " ".join("1" * 40), ""),
    ("has 49 words", X, "x0" + " neg" * MOST_WORDS, "", X),
    ("reads x1, which is not given", X, "x1", "", X),
    ("a float for its index", X, "0.0 take0", "", X[None]),
    ("both loads x0 and takes", X, "x0 take0", "", IDS[None]),
    ("no gaps", X, "x0", "", X, None, X),
    ("reduction must be", X, "x0", "mean", X[:, None]),
    ("a reduction needs", X, "1", "sum"),
    ("a reduction needs", X, "x0", "max", torch.ones(3, 0)),
    (r"x1 must have shape \[3, 2\]", X, "x0", "sum", torch.ones(3, 2), torch.ones(3, 4)),
    (r"x0 must have shape \[3\]", X, "x0", "", X[:1]),
    ("one or more rows", X, "0 take0", "", X),
    ("one or more rows", X, "0 take0", "", torch.ones(0, 3)),
    ("at most 4 dimensions", torch.ones(1, 1, 1, 1, 1), "1", ""),
    ("must not overlap", X[:1].expand(3), "1", ""),
    ("x0 must be one of float32", X, "x0", "", X.short()),
    ("out must be one of float32", X.byte(), "1", ""),
]


@parametrize("device", DEVICES)
def test_bad_arguments_are_refused_by_name(device):
    # The CPU's kernel has checks of its own once it is loaded.
    elementwise(torch.ones(1), "1", "")
    for message, *arguments in REFUSALS:
        with pytest.raises((ValueError, TypeError), match=message):
            elementwise(*call_on(device, "_elementwise", *arguments).arguments)


def problem_of(expression, dtypes, out=torch.float32, reduction=""):
    shape = (3, 2) if reduction else (3,)
    inputs = [
        torch.zeros((1,) * (f"take{i}" in expression) + shape, dtype=dtype)
        for i, dtype in enumerate(dtypes)
    ]
    call = Elementwise(torch.zeros(3, dtype=out), expression, reduction, *inputs)
    call.check()
    return call.prepare()[0]


def kernel_of(*arguments):
    return problem_of(*arguments).plan(APPLE, None).kernels[0]


def test_a_kernel_depends_on_the_form_and_the_dtypes_alone():
    half, long = [torch.float16], "x0 {}" + " sigmoid" * 46
    assert kernel_of("x0 2.0 mul", half) == kernel_of("x0 -inf mul", half)
    assert kernel_of("x0 2.0 mul", half).instance.endswith("Mul<Load<0, half>, Real<0>>>")
    names = {kernel_of(long.format(w), [dtype]).name for w in ("sin", "cos") for dtype in DTYPES}
    assert len(names) == 2 * len(DTYPES)
    assert max(map(len, names)) < 100


def random_problem(random):
    """Inputs 0 to 5 have each dtype, and input 6 is a table."""

    def tree(depth):
        if depth == 0 or random.random() < 0.1:
            return random.choice([*(f"x{i}" for i in range(6)), "x0", "x1", "2", "0.5", "x4 take6"])
        word = random.choice(list(ARITY))
        return " ".join([*(tree(depth - 1) for _ in range(ARITY[word])), word])

    while len((expression := tree(random.randint(1, 6))).split()) > MOST_WORDS:
        pass
    dtypes, reduction = (*DTYPES, random.choice(DTYPES)), random.choice(["", "", "sum", "max"])
    return problem_of(expression, dtypes, random.choice(DTYPES), reduction)


def passes(problem, backend, device=CPU):
    return try_example(Elementwise, problem, None, backend, device).passed


def test_the_examples_of_random_expressions_pass_a_right_kernel():
    random = Random(0)
    for _ in range(1000 if TEST_ALL else 100):
        problem = random_problem(random)
        assert passes(problem, NATIVE.backend()), problem


def test_an_example_is_fair_to_a_sum_that_is_exact_in_only_one_order():
    for expression in ("x0 x5 min", "x1 x2 mul"):
        assert passes(problem_of(expression, DTYPES, reduction="sum"), NATIVE.backend())


AWKWARD = [
    "x0 abs neg 1.0 sub log",
    "x0 x0 sub",
    "x0 exp exp exp exp x1 mul",
    "x0 exp log x0 abs eq",
    "x0 sigmoid x0 mul x0 silu sub",
    "x0 3.0 div 3.0 mul floor",
    "x0 tanh bfloat16 x1 exp exp mul sin",
]


@parametrize("expression", AWKWARD)
def test_awkward_examples_tell_a_right_kernel_from_an_idle_one(expression):
    class Idle(Backend):
        def _run(self, call):
            return call.out.new_empty(0)

    problem = problem_of(expression, [torch.float32] * 2)
    assert passes(problem, NATIVE.backend())
    assert not passes(problem, Idle())


@parametrize("target", TARGETS)
def test_an_example_passes_on_every_target(target):
    problem = problem_of(choosing(APPROXIMATE[0].split()), [torch.float32] * 2 + [torch.int32])
    assert passes(problem, target.backend(), torch.device(target.device))


@parametrize(
    "right, wrong, reduction",
    [
        ("gelu", "gelu_tanh", ""),
        ("bfloat16", "float16", ""),
        ("float16", "float32", ""),
        ("floor", "int64", ""),
        ("x1 lt", "x1 le", ""),
        ("x1 mul x1 eq", "x1 mul x0 eq", ""),
        ("log", "abs log", ""),
        ("sqrt", "sqrt 1.001 mul", "sum"),
        ("log x1 max", "log x1 min", "max"),
    ],
)
def test_an_example_fails_a_kernel_that_is_slightly_wrong(right, wrong, reduction):
    class Mistaken(Backend):
        def _run(self, call):
            return replace(call, expression=f"x0 {wrong}").reference()

    problem = problem_of(f"x0 {right}", [torch.float32] * 2, reduction=reduction)
    assert passes(problem, NATIVE.backend())
    assert not passes(problem, Mistaken())


@pytest.mark.usefixtures("needs_nvrtc")
@parametrize("capability", [HOPPER, TURING])
def test_every_word_compiles_for_nvidia(capability):
    runtime = CompileOnly(APPLE, capability)
    unary = " ".join(word for word, arity in ARITY.items() if arity == 1)
    binary = " ".join(f"x{i % 6} {word}" for i, word in enumerate(ARITY) if ARITY[word] == 2)
    for expression, reduction in ((f"x5 x3 take6 {unary} 1 where", ""), (f"0.5 {binary}", "sum")):
        problem = problem_of(expression, (*DTYPES, torch.float16), torch.bfloat16, reduction)
        ShaderBackend("cuda", runtime, APPLE).run(Elementwise.example(problem, None))
    assert are_binaries(runtime.binaries)
