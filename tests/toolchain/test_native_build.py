"""Building, caching and loading native code, and how the CPU library joins the dispatcher."""

import contextlib
import ctypes
import dataclasses
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torch_metalq as mq
from tests.support.tools import require_tool
from torch_metalq._base import native_build, native_libraries
from torch_metalq._base.native_build import NativeBuildError, NativeLibrary, compile_library
from torch_metalq._base.settings import cache_dir
from torch_metalq._formats.native import cpu_library

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """A library that compiles at once, and an empty cache. Both paths have spaces."""
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(tmp_path / "the cache"))
    folder = tmp_path / "the sources" / "tiny"
    folder.mkdir(parents=True)
    (folder / "answer.h").write_text("#define ANSWER 42\n")
    (folder / "tiny.cpp").write_text(
        '#include "answer.h"\nextern "C" int answer() { return ANSWER; }\n'
    )
    return NativeLibrary("tiny", folder.parent, ("tiny/tiny.cpp",), ("tiny",))


def answer(library):
    return ctypes.CDLL(str(native_build.load_library(library))).answer()


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT, **options})
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class HeldBuilds:
    """Processes that load a library with a compiler that waits, mid-build, to be released."""

    def __init__(self, library, folder, stack):
        self.library, self.stack = library, stack
        self.started, self.gate = folder / "started", folder / "gate"
        os.mkfifo(self.started)
        os.mkfifo(self.gate)
        self.compiler = folder / "held-c++"
        started, gate = shlex.quote(str(self.started)), shlex.quote(str(self.gate))
        self.compiler.write_text(
            f'#!/bin/sh\ncase "$*" in *tiny.cpp*) echo > {started}; read line < {gate};; esac\n'
            f'exec {require_tool("c++")} "$@"\n'
        )
        self.compiler.chmod(0o755)
        # Open at both ends, so that neither side blocks on opening them.
        self.started_end, self.gate_end = (
            stack.enter_context(path.open("r+b", buffering=0)) for path in (self.started, self.gate)
        )
        stack.callback(self.release)

    def start(self):
        code = (
            "from pathlib import PosixPath; from torch_metalq._base.native_build import *;"
            f"load_library({self.library!r})"
        )
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=ROOT,
            env={**os.environ, "CXX": str(self.compiler)},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(self._end_group, process)
        return process

    def wait_until_compiling(self):
        assert select.select([self.started_end], [], [], 300)[0], "the compiler never started"

    def release(self):
        self.gate_end.write(b"\n")

    @staticmethod
    def _end_group(process):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def held(tiny, tmp_path):
    with contextlib.ExitStack() as stack:
        yield HeldBuilds(tiny, tmp_path, stack)


def test_builds_once_outside_an_activated_environment(tiny, tmp_path, monkeypatch, capsys):
    spaced = tmp_path / "site packages"
    spaced.mkdir()
    (spaced / "torch").symlink_to(Path(torch.__file__).parent)
    monkeypatch.syspath_prepend(spaced)
    monkeypatch.setenv("PATH", os.defpath)

    assert answer(tiny) == 42
    (message,) = capsys.readouterr().err.splitlines()
    assert "building tiny" in message
    (log,) = cache_dir().rglob("*.log")
    assert str(spaced) in log.read_text()

    monkeypatch.setenv("CXX", "no-such-compiler")
    assert answer(tiny) == 42
    assert not capsys.readouterr().err


def test_the_key_follows_sources_flags_and_torch_but_not_the_folder(tiny, tmp_path, monkeypatch):
    moved = dataclasses.replace(tiny, root=shutil.copytree(tiny.root, tmp_path / "moved"))
    assert moved.file_name() == tiny.file_name()

    names = [tiny.file_name()]
    names.append(dataclasses.replace(tiny, compile_flags=("-O1",)).file_name())
    names.append(dataclasses.replace(tiny, link_flags=("-lm",)).file_name())
    names += [dataclasses.replace(tiny, generated=(("a.h", text),)).file_name() for text in "ab"]
    (tiny.root / "tiny" / "answer.h").write_text("#define ANSWER 43\n")
    names.append(tiny.file_name())
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    names.append(tiny.file_name())
    names += [cpu_library(name).file_name() for name in native_libraries.INSTRUCTION_SETS]
    assert len(set(names)) == len(names)


def test_a_prebuilt_library_is_used_only_while_its_key_matches(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(native_build, "PREBUILT_DIR", tmp_path)
    prebuilt = tmp_path / tiny.file_name()
    source = tiny.root / tiny.sources[0]
    subprocess.run([require_tool("c++"), "-shared", "-fPIC", source, "-o", prebuilt], check=True)
    assert native_build.load_library(tiny) == prebuilt
    (tiny.root / "tiny" / "answer.h").write_text("#define ANSWER 43\n")
    assert answer(tiny) == 43


def test_a_damaged_cached_library_is_rebuilt(tiny):
    cached = cache_dir() / "native" / tiny.file_name()
    cached.parent.mkdir(parents=True)
    cached.write_text("not a library")
    assert answer(tiny) == 42


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:4096].ljust(len(data), b"\0")],
    ids=["cut short", "zeroed"],
)
def test_a_library_that_would_crash_the_process_is_rebuilt(tiny, tmp_path, monkeypatch, damage):
    # In a copy of the cache, because a process never loads one path twice.
    built = native_build.load_library(tiny)
    copy = shutil.copytree(cache_dir(), tmp_path / "copy")
    (copy / "native" / built.name).write_bytes(damage(built.read_bytes()))
    monkeypatch.setenv("TORCH_METALQ_CACHE", str(copy))
    assert answer(tiny) == 42


def test_a_failed_build_names_the_cause_and_the_log(tiny):
    (tiny.root / "tiny" / "answer.h").write_text("#error no answer today\n")
    with pytest.raises(NativeBuildError, match="no answer today") as failure:
        native_build.load_library(tiny)
    (log,) = cache_dir().rglob("*.log")
    assert str(log) in str(failure.value)
    assert not list(cache_dir().rglob("*.so"))


def test_a_missing_compiler_is_named(tiny, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(NativeBuildError, match=r"no C\+\+ compiler: 'no-such-compiler'"):
        native_build.load_library(tiny)


def test_an_unusable_cache_names_the_setting(tiny):
    cache_dir().write_text("a file, not a folder")
    with pytest.raises(NativeBuildError, match="TORCH_METALQ_CACHE"):
        native_build.load_library(tiny)


def test_a_killed_build_does_not_hold_up_the_next(tiny, held, capsys):
    killed = held.start()
    held.wait_until_compiling()
    killed.kill()  # its compiler lives on, as after an out-of-memory kill
    killed.wait()
    assert list(cache_dir().rglob("*.work-*"))

    assert answer(tiny) == 42
    assert "waiting" not in capsys.readouterr().err
    assert not list(cache_dir().rglob("*.work-*"))


def test_concurrent_first_uses_share_one_build(held):
    first = held.start()
    held.wait_until_compiling()
    second = held.start()
    assert any("waiting for another process" in line for line in second.stderr)
    held.release()
    assert first.wait(timeout=300) == second.wait(timeout=300) == 0
    assert "building" not in second.stderr.read()


def test_a_stuck_build_is_overtaken(tiny, held, monkeypatch):
    stuck = held.start()
    held.wait_until_compiling()
    monkeypatch.setattr(native_build, "_LOCK_TIMEOUT_SECONDS", 0.1)
    assert answer(tiny) == 42
    held.release()
    assert stuck.wait(timeout=300) == 0


@pytest.mark.parametrize(
    ("features", "best"),
    [
        ("avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512_vnni", "avx512_vnni"),
        ("avx2 fma f16c avx512f avx512bw avx512dq avx512vl", "avx512"),
        ("avx2 fma f16c avx512f", "avx2"),
        ("avx f16c", "generic"),
        ("fp asimd asimddp i8mm", "neon_i8mm"),
        ("fp asimd asimddp", "neon_dotprod"),
        ("fp asimd", "neon"),
    ],
)
def test_the_best_instruction_set_is_chosen(monkeypatch, features, best):
    monkeypatch.delenv("TORCH_METALQ_CPU_ISA", raising=False)
    monkeypatch.setattr(native_libraries, "_cpu_features", lambda: set(features.split()))
    monkeypatch.setattr(native_libraries, "sys", SimpleNamespace(platform="linux"))
    assert native_libraries.choose_isa() == best


@pytest.mark.parametrize("printed", ["1\n", "0\n", "", PermissionError()], ids=repr)
def test_a_mac_takes_i8mm_only_if_it_has_it_and_is_asked(monkeypatch, printed):
    def sysctl(command, **_):
        assert command[-1] == "hw.optional.arm.FEAT_I8MM"
        if isinstance(printed, OSError):
            raise printed
        return SimpleNamespace(stdout=printed)

    monkeypatch.setattr(native_libraries, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(native_libraries, "platform", SimpleNamespace(machine=lambda: "arm64"))
    monkeypatch.setattr(native_libraries, "subprocess", SimpleNamespace(run=sysctl))
    monkeypatch.delenv("TORCH_METALQ_CPU_ISA", raising=False)
    assert native_libraries.choose_isa() == "neon_dotprod"
    monkeypatch.setenv("TORCH_METALQ_CPU_ISA", "neon_i8mm")
    if printed == "1\n":
        assert native_libraries.choose_isa() == "neon_i8mm"
    else:
        with pytest.raises(NativeBuildError, match="neon_i8mm is not supported by this CPU"):
            native_libraries.choose_isa()


def test_an_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.setattr(native_libraries, "_cpu_features", lambda: {"asimd", "asimddp"})
    monkeypatch.setenv("TORCH_METALQ_CPU_ISA", "NEON")
    assert native_libraries.choose_isa() == "neon"
    for name, problem in [("avx2", "not supported by this CPU"), ("mmx", "unknown")]:
        monkeypatch.setenv("TORCH_METALQ_CPU_ISA", name)
        with pytest.raises(NativeBuildError, match=f"{problem}; choose from neon_dotprod, neon, "):
            native_libraries.choose_isa()


@pytest.mark.parametrize("isa", ["neon_dotprod", "neon_i8mm"])
def test_clang_accepts_the_flags_for_apple_silicon(isa):
    flags = cpu_library(isa, "darwin").compile_flags
    compiler = require_tool("clang++" if sys.platform == "darwin" else "clang++-19")
    command = [compiler, "--target=arm64-apple-macos14.0", "-Werror", *flags, "-xc++", "-dM", "-E"]
    macros = subprocess.check_output([*command, os.devnull], text=True)
    assert "__ARM_FEATURE_DOTPROD" in macros
    assert ("__ARM_FEATURE_MATMUL_INT8" in macros) == (isa == "neon_i8mm")


def build_wheel(folder, preamble=""):
    """The wheel's file name, and the names in it. It is unpacked into folder / "installed"."""
    project = folder / "project"
    for name in ("torch_metalq", "csrc", "shaders"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    run_python(f"{preamble}\nimport setuptools.build_meta as b; b.build_wheel('..')", cwd=project)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "installed")
        return wheel.name, archive.namelist()


def test_without_torch_the_wheel_is_pure_and_carries_the_sources(tmp_path):
    wheel, names = build_wheel(tmp_path, "import sys; sys.modules['torch'] = None")
    assert wheel.endswith("-py3-none-any.whl")
    assert not [name for name in names if name.endswith(".so")]
    library = cpu_library("generic")
    installed = dataclasses.replace(library, root=tmp_path / "installed/torch_metalq/_csrc")
    assert installed.file_name() == library.file_name()


@pytest.fixture
def unoptimized(tmp_path, monkeypatch):
    """Optimising takes most of a build."""
    hasty = tmp_path / "hasty-c++"
    hasty.write_text(f'#!/bin/sh\nexec {require_tool("c++")} "$@" -O0\n')
    hasty.chmod(0o755)
    monkeypatch.setenv("CXX", str(hasty))


@pytest.mark.usefixtures("unoptimized")
def test_with_torch_the_wheel_needs_no_compiler(tmp_path):
    only_torch = "import sys; sys.modules.update(gguf=None, transformers=None)"
    wheel, _ = build_wheel(tmp_path, only_torch)
    assert not wheel.endswith("-any.whl")
    environment = {**os.environ, "CXX": "no-such-compiler", "TORCH_METALQ_CACHE": str(tmp_path)}
    code = "import torch_metalq as mq; assert mq.backend('cpu') == 'cpu'; print(mq.__file__)"
    done = run_python(code, cwd=tmp_path / "installed", env=environment)
    assert "installed" in Path(done.stdout.strip()).parts


NEW_OPERATOR = """
#pragma once
namespace metalq { float twice(float value); }
#ifdef METALQ_TWICE_KERNELS
float metalq::twice(float value) { return 2 * value; }
#endif
#ifdef METALQ_WITH_TORCH
#include "../tensors.h"
namespace metalq {
inline at::Tensor twice_op(Arguments arguments) {
  at::Tensor out = empty_rows({}, 1, at::kFloat);
  *static_cast<float*>(out.mutable_data_ptr()) = twice(arguments[0].toTensor().item().toFloat());
  return out;
}
const Operator<twice_op> kTwice("twice");
}
#endif
"""


def clone_q5_k(project, name, has_encoder):
    """Edits the table, and writes a shader, a decoder and perhaps an encoder."""

    def renamed(text):
        return text.replace("Q5_K", name.upper())

    table = project / "torch_metalq/_formats/table.py"
    row = f'_row("{name}", 13, 256, 176, {"63 * _HALF" if has_encoder else None}),'
    table.write_text(table.read_text().replace("\n_ROWS = (", f"\n_ROWS = ({row}"))
    for folder in (project / "shaders/formats", project / "csrc/cpu/formats"):
        (folder / f"{name}.h").write_text(renamed((folder / "q5_k.h").read_text()))
    if has_encoder:
        folder = project / "csrc/encoders/formats"
        struct = re.search(r"struct Q5_K .*?\n};", (folder / "k_quants.h").read_text(), re.S)[0]
        text = f'#include "k_quants.h"\nnamespace metalq::encoders {{ {renamed(struct)} }}\n'
        (folder / f"{name}.h").write_text(text)


@pytest.mark.usefixtures("unoptimized")
def test_new_formats_and_cpu_operators_need_no_list_to_be_edited(tmp_path):
    for name in ("torch_metalq", "csrc", "shaders"):
        shutil.copytree(ROOT / name, tmp_path / name)
    clone_q5_k(tmp_path, "twin", has_encoder=True)
    clone_q5_k(tmp_path, "read_only", has_encoder=False)
    (tmp_path / "csrc/cpu/ops/twice.h").write_text(NEW_OPERATOR)
    code = """
        import pytest, torch, torch_metalq as mq

        torch.library.define("metalq::twice", "(Tensor x) -> Tensor")
        assert mq.backend("cpu") == "cpu"
        assert torch.ops.metalq.twice(torch.tensor(21.0)).item() == 42

        weight, x = torch.randn(19, 512), torch.randn(3, 512)
        packed = mq.quantize(weight, "q5_k")
        assert torch.equal(mq.quantize(weight, "twin"), packed)
        with pytest.raises(ValueError, match="read_only can be read but has no encoder"):
            mq.quantize(weight, "read_only")
        linear = torch.ops.metalq.linear
        for name in ("twin", "read_only"):
            assert torch.equal(mq.dequantize(packed, name), mq.dequantize(packed, "q5_k"))
            assert torch.equal(linear(x, packed, name), linear(x, packed, "q5_k"))
    """
    run_python(code, cwd=tmp_path, env={**os.environ, "TORCH_METALQ_CACHE": str(tmp_path)})


def python_files_entered(call):
    entered = set()
    sys.setprofile(lambda frame, event, _: entered.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {Path(file).name for file in entered} - {Path(__file__).name}


def test_no_kernel_is_registered_until_every_codebook_fits():
    assert mq.backend("cpu") == "cpu"
    run_python("""
        import pytest, torch
        from torch_metalq._formats import CODEBOOK_NAMES, codebook
        from torch_metalq._base.native_build import NativeBuildError
        from torch_metalq._formats.native import load_cpu_kernels

        def is_registered():
            return torch._C._dispatch_has_kernel_for_dispatch_key("metalq::linear", "CPU")

        right = {name: codebook(name) for name in CODEBOOK_NAMES}
        faults = [
            ("iq4_nl", right["iq4_nl"][:-1]),
            ("iq2_s", right["iq2_xs"]),
            ("mxfp4", right["iq4_nl"]),  # levels beyond its range
            ("iq3_s", right["iq3_s"] - 1),  # a magnitude of zero
            ("iq2_xs", right["iq3_s"].repeat(1, 2)),  # too many magnitudes
        ]
        cases = [(name, {**right, name: table}) for name, table in faults]
        cases += [(name, {key: right[key] for key in right if key != name}) for name in right]
        for name, codebooks in cases:
            with pytest.raises(NativeBuildError, match=f"codebook of {name} is missing or"):
                load_cpu_kernels(codebooks)
            assert not is_registered()
        load_cpu_kernels(right)
        assert is_registered()
    """)


def test_python_is_entered_only_to_record_a_gradient():
    assert mq.backend("cpu") == "cpu"
    packed = mq.quantize(torch.randn(4, 32), "q8_0")
    x, leaf = torch.randn(1, 32), torch.randn(1, 32, requires_grad=True)
    linear = torch.ops.metalq.linear.default
    assert python_files_entered(lambda: linear(x, packed, "Q8_0")) == {"_ops.py"}
    with torch.no_grad():
        assert python_files_entered(lambda: linear(leaf, packed, "q8_0")) == {"_ops.py"}
    assert linear(leaf, packed, "q8_0").grad_fn
    assert linear(x, packed, "q8_0", torch.zeros(4, requires_grad=True)).grad_fn


def test_arguments_that_only_python_accepts_do_not_recurse(monkeypatch):
    assert mq.backend("cpu") == "cpu"
    packed = mq.quantize(torch.randn(4, 32), "q8_0")
    with monkeypatch.context() as patch:
        patch.setattr("torch_metalq._ops.checks.FLOAT_DTYPES", (torch.float64,))
        with pytest.raises(RuntimeError, match="native kernel does not support these arguments"):
            mq.dequantize(packed, "q8_0", torch.float64)
    with pytest.raises(TypeError, match="float64"):
        mq.dequantize(packed, "q8_0", torch.float64)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_kernels_run_on_torchs_own_threads():
    assert mq.backend("cpu") == "cpu"
    run_python("""
        import os, numpy, torch, torch_metalq
        threads = lambda: len(os.listdir("/proc/self/task"))
        torch.set_num_threads(2)
        packed = torch.from_numpy(numpy.zeros((1024, 18 * 32), numpy.uint8))
        x = torch.ones(1, 1024)
        torch.ops.metalq.linear(x, packed[:1], "q4_0")
        before = threads()
        torch.ops.metalq.linear(x, packed, "q4_0")
        assert threads() == before + 1, "the kernel ran serially"
        torch.ones(1 << 20).sin()
        assert threads() == before + 1, "torch started a pool of its own"
    """)


def test_a_mac_without_the_command_line_tools_is_told_how_to_get_them(tmp_path, monkeypatch):
    for stub in ("c++", "xcode-select"):
        (tmp_path / stub).write_text("#!/bin/sh\nexit 2\n")
        (tmp_path / stub).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(NativeBuildError, match="run `xcode-select --install`"):
        compile_library(cpu_library("generic"), tmp_path / "library.so", tmp_path / "log")
