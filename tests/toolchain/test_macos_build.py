"""The native libraries, built for arm64 macOS against the real torch wheels. Nothing is run."""

import re
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from tests.doubles.macos import metal_api
from tests.doubles.macos.cross_build import cross_build, cross_built
from tests.doubles.macos.mach_o import MachO
from tests.doubles.macos.wheels import TORCH_VERSIONS
from torch_metalq._base.native_build import NativeBuildError, NativeLibrary
from torch_metalq._base.native_libraries import mps_library
from torch_metalq._formats.native import cpu_library, encoder_library

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="cross-compiles from Linux"),
]

OLDEST, NEWEST = TORCH_VERSIONS
BOTH_ENDS = [NEWEST, pytest.param(OLDEST, marks=pytest.mark.portability)]
BRIDGE = mps_library()
CPU = cpu_library("neon_dotprod", "darwin")

# The linker has no libc++ or libobjc here, so their names alone may stay unresolved.
RUNTIME_NAME = re.compile(
    r"__Z(T[ISTV])?N?K?S[ts]"  # in namespace std
    r"|__Z(nw|na|dl|da)"  # new and delete
    r"|__ZT[IS]P?K?[a-z]$"  # the type information of built-in types
    r"|__ZTVN10__cxxabiv1|___cxa_|___gxx_personality_v0$|___dynamic_cast$"
    r"|_objc_|___objc_personality_v0$"
)


def unresolved(binary):
    names = (name for name, library in binary.imports().items() if library is None)
    return [name for name in names if not RUNTIME_NAME.match(name)]


def has_dot_products(binary):
    by_vector, by_element = (0xFFE0FC00, 0x4E809400), (0xFFC0F400, 0x4F80E000)
    words = set(binary.instructions())
    return any(word & mask == sdot for word in words for mask, sdot in (by_vector, by_element))


@pytest.fixture
def control(tmp_path):
    """Builds a few lines with the bridge's flags."""

    def build(text, version=NEWEST, link_flags=BRIDGE.link_flags):
        (tmp_path / "control.mm").write_text(f"#include <Metal/Metal.h>\n{text}\n")
        library = NativeLibrary("control", tmp_path, ("control.mm",), (), BRIDGE.compile_flags)
        cross_build(replace(library, link_flags=link_flags), version, tmp_path / "control.so")
        return MachO(tmp_path / "control.so")

    return build


def test_the_pinned_wheels_are_the_ends_of_the_supported_range():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    oldest, newest = (int(version.split(".")[1]) for version in TORCH_VERSIONS)
    assert f"torch>=2.{oldest},<2.{newest + 1}" in project["dependencies"]


@pytest.mark.parametrize("version", TORCH_VERSIONS)
def test_the_bridge_compiles_cleanly_and_links(version):
    bridge = cross_built(BRIDGE, version)
    assert unresolved(bridge) == []
    assert {"libtorch_cpu.dylib", "libc10.dylib", "Metal"} <= set(bridge.imports().values())


@pytest.mark.parametrize("version", BOTH_ENDS)
def test_the_cpu_kernels_compile_cleanly_and_link(version):
    kernels = cross_built(CPU, version)
    assert unresolved(kernels) == []
    assert {"libtorch_cpu.dylib", "libc10.dylib"} <= set(kernels.imports().values())
    assert has_dot_products(kernels)


@pytest.mark.parametrize("version", BOTH_ENDS)
def test_the_encoders_compile_cleanly_and_link(version):
    encoders = cross_built(encoder_library("neon_dotprod", "darwin"), version)
    assert unresolved(encoders) == []
    assert encoders.imports()["_torch_parallel_for"] == "libtorch_cpu.dylib"


def test_metal_cpp_has_every_selector_that_the_bridge_sends():
    selectors = cross_built(BRIDGE, NEWEST).selectors()
    assert "dispatchThreadgroups:threadsPerThreadgroup:" in selectors
    assert metal_api.unknown_selectors(selectors) == set()


def test_our_declarations_agree_with_metal_cpp():
    """The bridge compiles against these alone, so they hold every method and value that it uses."""
    assert metal_api.wrong_methods(metal_api.our_declarations()) == []
    assert metal_api.wrong_enumerators(metal_api.our_declarations()) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("void f() { int idle; }", "unused variable"),
        ("void f(int idle) {}", "unused parameter"),
        ("void f(id<MTLDevice> device) { [device threadExecutionWidth]; }", "threadExecutionWidth"),
        # These are one type on Linux.
        ("long* f(int64_t* numbers) { return numbers; }", "long long"),
    ],
    ids=["Wall", "Wextra", "wrong receiver", "int64_t"],
)
def test_control_faulty_code_does_not_compile(control, text, message):
    with pytest.raises(NativeBuildError, match=message):
        control(text)


@pytest.mark.parametrize(("version", "standard"), [(OLDEST, 201703), (NEWEST, 202002)])
def test_control_each_torch_chooses_its_own_flags(control, version, standard):
    with pytest.raises(NativeBuildError, match=f"{standard}L == 0"):
        control("static_assert(__cplusplus == 0);", version)


@pytest.mark.parametrize(("version", "is_missing"), [(OLDEST, True), (NEWEST, False)])
def test_control_a_function_that_torch_lacks_is_unresolved(control, version, is_missing):
    text = """
        namespace at::mps { class MPSStream* getStreamFromPool(); }
        void* f() { return at::mps::getStreamFromPool(); }
    """
    expected = ["__ZN2at3mps17getStreamFromPoolEv"] if is_missing else []
    assert unresolved(control(text, version)) == expected


def test_control_a_class_is_unresolved_without_its_framework(control):
    binary = control("id f() { return [MTLCompileOptions new]; }", link_flags=())
    assert unresolved(binary) == ["_OBJC_CLASS_$_MTLCompileOptions"]


def test_control_plain_code_has_no_dot_products(control):
    assert not has_dot_products(control("int f(int a, int b) { return a * b; }"))


def test_control_a_misspelt_selector_is_unknown(control):
    binary = control("SEL f(bool a) { return a ? @selector(name) : @selector(setBytes:atIndex:); }")
    assert metal_api.unknown_selectors(binary.selectors()) == {"setBytes:atIndex:"}


@pytest.mark.parametrize(
    ("right", "wrong", "reported"),
    [
        ("threadExecutionWidth", "threadWidth", "threadWidth"),
        ("@protocol MTLLibrary <", "@protocol MTLBuffer <", "newFunctionWithName:"),
        ("length:(NSUInteger)", "length:(int)", "setBytes:length:atIndex:"),
        ("- (NSString*)name;", "- (char*)name;", "name"),
        ("0x30001", "0x30002", "MTLLanguageVersion3_1"),
        ("Version3_1", "Version3_9", "MTLLanguageVersion3_9"),
    ],
    ids=["selector", "class", "argument", "result", "value", "enumerator"],
)
def test_control_a_wrong_declaration_is_reported(right, wrong, reported):
    text = metal_api.our_declarations().replace(right, wrong)
    assert metal_api.wrong_methods(text) + metal_api.wrong_enumerators(text) == [reported]
