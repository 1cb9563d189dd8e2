import io
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.support.command import main
from tests.support.gguf_files import write_weights

METADATA = {
    "general.architecture": "llama",
    "general.file_type": 15,
    "llama.block_count": 2,
    "llama.expert_count": 4,
    "tokenizer.ggml.tokens": [f"t{index}" for index in range(1000)],
}
# The same three weights in either container: 2,048 + 256 + 256 values in 1,152 + 72 + 1,024 bytes.
WEIGHTS = {
    "experts": (torch.zeros(4, 2, 144, dtype=torch.uint8), (4, 2, 256), 12),
    "head": (torch.zeros(4, 18, dtype=torch.uint8), (4, 64), 42),
    "norm": (torch.ones(256), (256,), 0),
}
FORMATS = {"experts": "q4_k", "head": "q2_0", "tied and absent": "q2_0"}


def run(*arguments):
    assert main(["--traceback", "inspect", *map(str, arguments)]) == 0


@pytest.fixture
def lines(capsys):
    def of(*arguments):
        run(*arguments)
        return [re.sub(" +", " ", line) for line in capsys.readouterr().out.splitlines()]

    return of


@pytest.fixture
def report(capsys):
    def of(*arguments):
        run(*arguments, "--json")
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return of


def save_gguf(path, metadata=METADATA, names=WEIGHTS):
    return write_weights(path, metadata, {name: WEIGHTS[name] for name in names})


def save_config(folder, **config):
    sizes = {"model_type": "llama", "num_hidden_layers": 2, "num_local_experts": 4}
    (folder / "config.json").write_text(json.dumps(sizes | {"vocab_size": 1000} | config))


def save_packed(folder, **changes):
    folder.mkdir(exist_ok=True)
    ours = {"quant_method": "metalq", "format_version": 1, "format": "q4_k_m", "formats": FORMATS}
    save_config(folder, quantization_config=ours | changes)
    save_file({name: weight[0] for name, weight in WEIGHTS.items()}, folder / "model.safetensors")
    return folder


def save_sharded(folder):
    save_config(folder, text_config={"num_hidden_layers": 7})
    save_file({"a": torch.ones(3, 4).bfloat16()}, folder / "1.safetensors")
    small = {"b": torch.ones(4).to(torch.float8_e4m3fn), "c": torch.tensor(True)}
    save_file(small, folder / "2.safetensors")
    homes = {"a": "1.safetensors", "b": "2.safetensors", "c": "2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.fixture(params=[save_gguf, save_packed])
def model(request, tmp_path):
    return request.param(tmp_path / "modèle à moi")


def test_the_summary(model, lines):
    shown = lines(model)
    facts = ["architecture llama", "layers 2", "experts 4", "vocabulary 1000", "parameters 2,560"]
    assert {*facts, "bits per weight 7.03"} <= set(shown)
    assert "format q4_k_m" in map(str.lower, shown)
    assert not any("None" in line for line in shown)
    assert shown[-3:] == [
        "Q4_K 1 2,048 4.50 1.2 kB 51.2%",
        "F32 1 256 32.00 1.0 kB 45.6%",
        "Q2_0 1 256 2.25 72 B 3.2%",
    ]


def test_tensors_are_listed_in_values(model, lines):
    assert set(lines(model, "--tensors")[-3:]) == {
        "experts Q4_K 4 x 2 x 256 1.2 kB",
        "head Q2_0 4 x 64 72 B",
        "norm F32 256 1.0 kB",
    }


def test_json(model, report):
    brief, full = report(model), report(model, "--tensors", "--metadata")
    assert full.keys() - brief.keys() == {"tensors", "metadata"}
    assert (brief["parameters"], brief["tensor_bytes"]) == (2560, 2248)
    assert brief["bits_per_weight"] == 8 * 2248 / 2560
    assert brief["types"]["Q2_0"]["tensor_bytes"] == 72
    (file,) = brief["files"]
    assert brief["file_bytes"] == os.path.getsize(file)
    head = {"name": "head", "type": "Q2_0", "shape": [4, 64], "bytes": 72, "file": file}
    assert head in full["tensors"]


def test_metadata_is_shortened_and_escaped_but_whole_in_json(tmp_path, lines, report):
    odd = {
        "general.name": "\x1b[2J\x9b\u202e\udcff",
        "template\r": "line\n" * 100,
        "tokens": ["x" * 100, "\n"],
        "epsilon": 1e-5,
        "scores": [float("-inf")],
    }
    path = save_gguf(tmp_path / "m.gguf", METADATA | odd)
    shown = lines(path, "--metadata")
    assert all(line.isprintable() for line in shown)
    assert {
        r"name \x1b[2J\x9b\u202e\udcff",
        "tokenizer.ggml.tokens ['t0', 't1', 't2', 't3', 't4', 't5', ...] (1,000 items)",
        r"template\r " + r"line\n" * 16 + "... (500 characters)",
        f"tokens ['{'x' * 32}...', '\\n']",
        "epsilon 1e-05",
    } <= set(shown)
    rounded = {"epsilon": pytest.approx(1e-5), "scores": ["-inf"]}
    assert report(path, "--metadata")["metadata"] == METADATA | odd | rounded


def test_a_terminal_that_takes_only_ascii(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    run(save_gguf(tmp_path / "m.gguf", {"general.name": "Ġ"}))
    assert rb"\u0120" in sys.stdout.buffer.getvalue()


def test_a_gguf_with_no_tensors_and_keys_of_the_wrong_types(tmp_path, lines):
    odd = {"general.architecture": [1], "general.file_type": [2], "tokenizer.ggml.tokens": 3}
    shown = lines(save_gguf(tmp_path / "m.gguf", odd, names=()), "--tensors", "--metadata")
    assert {"tensors 0", "bits per weight -", "general.file_type [2]"} <= set(shown)


def test_a_split_gguf_is_counted_whole(tmp_path, report):
    shards = [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    split = {"split.count": 2, "split.tensors.count": 3}
    save_gguf(shards[0], METADATA | split | {"split.no": 0}, ["experts"])
    save_gguf(shards[1], split | {"split.no": 1}, ["head", "norm"])
    found = report(shards[1])
    assert (found["architecture"], found["parameters"]) == ("llama", 2560)
    assert found["file_bytes"] == sum(map(os.path.getsize, shards))


def test_a_sharded_checkpoint_goes_by_its_index(tmp_path, report, lines):
    save_file({"again": torch.ones(100)}, save_sharded(tmp_path) / "consolidated.safetensors")
    found = report(tmp_path)
    assert (found["layers"], found["parameters"], found["tensor_bytes"]) == (7, 17, 29)
    assert "text_config.num_hidden_layers 7" in lines(tmp_path, "--metadata")


def test_another_librarys_packed_values_are_not_called_parameters(tmp_path, report):
    found = report(save_packed(tmp_path, quant_method="gptq", format_version=9))
    assert (found["format"], found["parameters"], found["tensor_bytes"]) == ("gptq", None, 2248)


def test_bytes_with_no_format_are_pointed_out(tmp_path, capsys):
    run(save_packed(tmp_path, formats={"experts": "q4_k"}))
    assert "warning: config.json gives no format for 'head'" in capsys.readouterr().err


def test_an_error_is_one_line(tmp_path, capsys):
    path = save_gguf(tmp_path / "m.gguf")
    os.truncate(path, 100)
    assert main(["inspect", str(path)]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(r"torch-metalq: error: .*m\.gguf: .*cut short.*\n", err)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3, "formats": "new"}, "format_version 3.*upgrade torch-metalq"),
        ({"format_version": "1"}, "positive integer"),
        ({"formats": ["head"]}, "formats is not a JSON object"),
        ({"formats": {"head": "q9"}}, "'head'.*unknown format 'q9'"),
        ({"formats": {"head": "q8_0"}}, "'head'.*multiple of 34 bytes"),
        ({"formats": {"norm": "f16"}}, "'norm'.*is F32"),
    ],
)
def test_a_bad_quantization_config(tmp_path, changes, message):
    with pytest.raises(ValueError, match=rf"config\.json.*{message}"):
        run(save_packed(tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", lambda _: b"{", "not valid JSON"),
        ("config.json", lambda _: b"[]", "not a JSON object"),
        ("2.safetensors", lambda data: data[:-1], "cannot be read as safetensors"),
        ("2.safetensors", lambda _: b"", "cannot be read as safetensors"),
        ("2.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("2.safetensors", None, "is missing"),
    ],
)
def test_a_bad_file_in_a_checkpoint_is_named(tmp_path, name, change, message):
    path = save_sharded(tmp_path) / name
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        run(tmp_path)


def test_paths_that_are_no_model(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent: no such file or folder"):
        run(tmp_path / "absent")
    save_gguf(tmp_path / "m.gguf")
    with pytest.raises(ValueError, match=r"no safetensors checkpoint.*m\.gguf"):
        run(tmp_path)
    with pytest.raises(ValueError, match="name its folder"):
        run(save_packed(tmp_path) / "model.safetensors")


@pytest.mark.slow
def test_transformers_is_never_imported(tmp_path):
    script = (
        "import sys\n"
        "from tests.support.command import main\n"
        "for path in sys.argv[1:]: assert main(['--traceback', 'inspect', path]) == 0\n"
        "assert 'transformers' not in sys.modules"
    )
    paths = [save_gguf(tmp_path / "m.gguf"), save_packed(tmp_path / "packed")]
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2,560") == 2
