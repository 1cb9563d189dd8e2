"""Rewrite the manual's figures and pictures from the reports in docs/reports.

A page marks each generated block with `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch_metalq._measure.plots import draw_pictures, plot_quantizers
from torch_metalq._measure.report import results_of
from torch_metalq._measure.tables import Row, Table, training_rows

ROOT = Path(__file__).resolve().parent.parent
REPORTS = ROOT / "docs" / "reports"
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
GPU_REPORT = "h100"
GPU_MODELS = {
    "1b": "Llama-3.2-1B's shape",
    "granite": "granite-3.1-1b-a400m's shape",
    "qwen3-moe": "Qwen3-30B-A3B's shape",
    "qwen3.5": "Qwen3.5-9B's shape",
    "qwen3.5-moe": "Qwen3.5-35B-A3B's shape",
    "gemma4": "Gemma 4 E4B's shape",
    "8b": "Llama-3-8B's shape",
    "8b-long": "the same at 8,192 tokens of context",
}
CPU_MODELS = ("smollm2", "granite")
QUALITY_MODELS = (*CPU_MODELS, "granite-4")
WITH_MAC_SHADERS = "A Mac's shaders"
# The kernels that have a row of their own in the static model's table of registers.
APPLE_KERNELS = {
    "float_attend": "attention of one token",
    "float_attend_tile": "attention of several tokens",
    "float_merge": "merging their splits",
    "latent_attend": "attention over latents",
    "kv_attend": "attention over the quantized cache",
    "kv_append": "writing to that cache",
    "gated_delta": "the gated delta rule",
    "route": "choosing experts",
    "float_linear": "a router's product",
    "draw_token": "sampling",
    "elementwise": "a pointwise formula",
}
DRAFTING_TASKS = {
    "copy": "repeat a paragraph",
    "edit": "rename a variable in a function",
    "prose": "write a story",
}
MARKED = re.compile(r"<!-- figures: (\S+) -->\n.*?<!-- end -->", re.DOTALL)


def read(name: str) -> Any:
    return json.loads((REPORTS / f"{name}.json").read_bytes())


def read_all(prefix: str) -> list[Any]:
    return [read(path.stem) for path in sorted(REPORTS.glob(f"{prefix}*.json"))]


def gpu_rows(kind: str) -> list[Row]:
    return results_of(read(GPU_REPORT), kind)


def find(rows: Iterable[Row], **wanted: object) -> Row:
    return next(row for row in rows if wanted.items() <= row.items())


def table(header: Sequence[object], rows: Iterable[Sequence[object]], labels: int = 1) -> str:
    """The first `labels` columns are text, and the others numbers."""
    cells = [list(map(str, row)) for row in (header, *rows)]
    return Table(cells, ("<" * labels).ljust(len(header), ">")).markdown()


def times_by_tokens(rows: list[Row]) -> str:
    counts = sorted({row["tokens"] for row in rows})
    lines = [
        [kernel, *(f"{find(rows, kernel=kernel, tokens=n)['microseconds']:.1f}" for n in counts)]
        for kernel in dict.fromkeys(row["kernel"] for row in rows)
    ]
    return table(["Microseconds, by tokens", *counts], lines)


def in_bfloat16(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["dtype"] == "bfloat16"]


def model_table(rows: list[Row]) -> str:
    header = ["Contender", "Weights", "Prefill, tokens/s", "Decode, tokens/s", "Peak memory"]
    lines = [
        [
            f"`{row['contender']}`",
            row["weights"],
            f"{row['prefill_tokens_per_s']:.0f}",
            f"{row['decode_tokens_per_s']:.1f}",
            f"{row['peak_bytes'] / 1e9:.2f} GB" if row["peak_bytes"] else "not measured",
        ]
        for row in rows
    ]
    return table(header, lines, labels=2)


def speeds(report: Row, phase: str) -> dict[str, float]:
    return {f"`{row['contender']}`": row[f"{phase}_tokens_per_s"] for row in report["results"]}


def gpu_speeds(name: str, phase: str) -> dict[str, float]:
    """With a Mac's shaders where those were run, and with llama.cpp's own benchmark."""
    found = speeds(read(f"{GPU_REPORT}-model-{name}"), phase)
    if (REPORTS / f"{GPU_REPORT}-mac-shaders-{name}.json").exists():
        found[WITH_MAC_SHADERS] = speeds(read(f"{GPU_REPORT}-mac-shaders-{name}"), phase)["`plain`"]
    runs = read(f"{GPU_REPORT}-llama-bench")[name]
    (run,) = (run for run in runs if run["n_gen" if phase == "decode" else "n_prompt"])
    return found | {"`llama-bench`": run["avg_ts"]}


def over_llama_cpp(found: dict[str, float], ours: str) -> str:
    theirs = max(found["`llama.cpp`"], found.get("`llama-bench`", 0))
    return f"{found[ours] / theirs:.2f}x" if ours in found else ""


def headline() -> str:
    cases = {f"H100, {case}": partial(gpu_speeds, name) for name, case in GPU_MODELS.items()}
    cases |= {f"CPU, {Path(r['model']).name}": partial(speeds, r) for r in read_all("cpu-model-")}
    columns = [(ours, p) for ours in ("`plain`", WITH_MAC_SHADERS) for p in ("decode", "prefill")]
    lines = [
        [case, *(over_llama_cpp(speeds_of(phase), ours) for ours, phase in columns)]
        for case, speeds_of in cases.items()
    ]
    header = ["Over llama.cpp", "Decoding", "Prompt"]
    return table([*header, *(f"{title}, a Mac's shaders" for title in header[1:])], lines)


def gpu_table(phase: str) -> str:
    contenders = ["`plain`", "`sampled`", WITH_MAC_SHADERS, "`llama.cpp`", "`llama-bench`"]
    header, lines = [f"{phase.title()}, tokens/s", *contenders], []
    for name, case in GPU_MODELS.items():
        found = gpu_speeds(name, phase)
        lines.append([case, *(f"{found[c]:.0f}" if c in found else "" for c in contenders)])
        if phase == "decode":
            plain = find(read(f"{GPU_REPORT}-model-{name}")["results"], contender="plain")
            lines[-1].append(f"{plain['share_of_read_rate']:.0%}")
    return table(header + ["`plain`, of the read rate"] * (phase == "decode"), lines)


def gpu_serving() -> str:
    lines = []
    for name in ("1b", "8b"):
        report = read(f"{GPU_REPORT}-serving-{name}")
        plain, one, *several = report["tokens_per_s"].values()
        rates = [f"{one:.0f} ({one / plain:.0%})", *(f"{r:.0f} ({r / one:.2f}x)" for r in several)]
        lines.append([GPU_MODELS[name], f"{plain:.0f}", *rates, f"{report['same_replies']} of 8"])
    clients = ["One client", "Eight clients", "Eight, uneven", "Same replies"]
    return table(["Tokens/s", "`generate`", *clients], lines)


def gpu_run() -> str:
    report = read(GPU_REPORT)
    machine = "{device}, with torch {torch} and transformers {transformers}, on {date}"
    return (
        f"Measured on one {machine.format(**report['machine'])}:\n\n```sh\n{report['command']}\n```"
    )


def gpu_products() -> str:
    rows = in_bfloat16(gpu_rows("tokens"))
    shown = [
        r for r in rows if r["rows"] == 14336 and r["tokens"] in (1, 4, 16, 64, 128, 512, 2048)
    ]
    return times_by_tokens(shown)


def cpu_runs() -> str:
    blocks = []
    for report in read_all("cpu-model-"):
        rows = report["results"]
        formats = " ".join(dict.fromkeys(row["weights"] for row in rows))
        contenders = " ".join(dict.fromkeys(row["contender"] for row in rows))
        flags = f"--format {formats} --contenders {contenders} --rounds {report['rounds']}"
        blocks += [cpu_command(report, f"model {report['model']} {flags}"), model_table(rows)]
    for report in read_all("cpu-linear"):
        rows = report["results"]
        kernels = dict.fromkeys(row["kernel"] for row in rows)
        formats = " ".join(kernel.split()[1] for kernel in kernels if kernel.startswith("metalq"))
        tokens = " ".join(dict.fromkeys(str(row["tokens"]) for row in rows))
        flags = (
            "--shape {rows}x{width}".format(**rows[0]) + f" --format {formats} --tokens {tokens}"
        )
        blocks += [cpu_command(report, f"linear {flags}"), times_by_tokens(rows)]
    return "\n\n".join(blocks) or "No report of a CPU is stored."


def cpu_command(report: Row, arguments: str) -> str:
    machine = "{device}, with torch {torch}".format(**report)
    return f"Measured on {machine}:\n\n```sh\ntorch-metalq bench {arguments} --json\n```"


def streaming() -> str:
    report = read("cpu-streaming")
    speed, peak = report["tokens_per_s"], report["peak_bytes"]
    cases = {
        "resident": "all in memory",
        "warm": "streamed from a warm file cache",
        "cold": "streamed, with that cache dropped at each token",
    }
    lines = [
        [case, f"{speed[key]:.1f}", f"{peak[key] / 1e6:.0f} MB" if key in peak else "not measured"]
        for key, case in cases.items()
    ]
    return table(["Experts", "Decode, tokens/s", "Peak memory"], lines)


def cpu_drafting() -> dict[str, Row]:
    reports = (read(f"cpu-drafting-{name}") for name in CPU_MODELS)
    return {Path(report["model"]).name: report for report in reports}


def drafting_steps() -> str:
    reports = {f"H100, {GPU_MODELS['8b']}": read(f"{GPU_REPORT}-drafting-8b")}
    reports |= {f"two CPU cores, {name}": report for name, report in cpu_drafting().items()}
    sizes = (2, 4, 8)
    lines = [
        [case, *(f"{find(report['steps'], tokens=n)['cost']:.2f}x" for n in sizes)]
        for case, report in reports.items()
    ]
    return table(["Tokens in the step", *sizes], lines)


def drafting_gains() -> str:
    reports, cell = cpu_drafting(), "{gain:.2f}x ({accepted} of {drafted})"
    lines = [
        [title, *(cell.format(**find(report["tasks"], task=task)) for report in reports.values())]
        for task, title in DRAFTING_TASKS.items()
    ]
    return table(["Task", *reports], lines)


def scores(row: Row) -> list[str]:
    return [f"{row['perplexity']:.2f}", f"{row['mean_kl']:.4f}", f"{row['top1_agreement']:.1%}"]


def quality() -> str:
    header = ["Format", "MB", "Bits per weight", "Perplexity", "Mean KL", "Top-1"]
    lines = [
        [
            f"`{row['format']}`",
            f"{row['bytes'] / 1e6:.1f}",
            f"{row['bits_per_weight']:.2f}",
            *scores(row),
        ]
        for row in rows_of(read("quality"))
    ]
    return table(header, lines)


def comparisons() -> list[Row]:
    return [read(f"quantizers-{name}") for name in QUALITY_MODELS]


def quantizers() -> str:
    reports, cells = comparisons(), dict[tuple[str, str], list[str]]()
    for column, report in enumerate(reports):
        for row in report["results"]:
            name = f"`{row['quantizer']}`" if row["quantizer"][0] == "-" else row["quantizer"]
            scores = " / ".join(f"{each['mean_kl']:.4f}" for each in row["scores"].values())
            line = cells.setdefault((name, row["setting"]), [""] * len(reports))
            line[column] = f"{row['bytes'] / 1e6:.1f} MB: {scores}"
    header = ["Quantizer", "Setting", *(Path(report["model"]).name for report in reports)]
    # MLX's formats are not GGML's, so they stand apart.
    lines = [[*key, *cells[key]] for key in sorted(cells, key=lambda key: "mlx" in key[0])]
    peer = "llama_cpp_perplexity_ratio"
    excesses = ([row[peer] - 1 for row in report["results"] if peer in row] for report in reports)
    spans = (f"{min(each):+.1%} to {max(each):+.1%}" for each in excesses)
    lines.append(["llama.cpp's perplexity on the prose, over ours", "the `--size` files", *spans])
    return table(header, lines, labels=2)


def calibration() -> str:
    header, cells = ["Format"], defaultdict[str, list[str]](list)
    for name in QUALITY_MODELS:
        plain, calibrated = (read(f"formats-{name}{way}") for way in ("", "-calibrated"))
        header.append(Path(plain["model"]).name)
        for row in plain["results"]:
            after = find(calibrated["results"], format=row["format"])["mean_kl"]
            cells[f"`{row['format']}`"].append(f"{row['mean_kl']:.4f} to {after:.4f}")
    return table(header, ([format, *line] for format, line in cells.items()))


def cache_quality() -> str:
    lines = [
        ["{}, {}".format(*row["kv_bits"]), *scores(row)] for row in read("quality-cache")["results"]
    ]
    return table(["Bits of keys, values", "Perplexity", "Mean KL", "Top-1"], lines)


def gpu_training() -> str:
    header, *lines = training_rows(read(f"{GPU_REPORT}-training"))
    return table(header, lines)


def rows_of(evaluation: Row) -> list[Row]:
    return [evaluation["float"], *evaluation["results"]]


def most_registers(rows: Sequence[Row]) -> list[int]:
    return [max(row[field] for row in rows) for field in ("registers", "spills")]


def apple_products() -> str:
    report = read("apple-cost")
    columns = {
        **{str(tokens): ("dense", "float16", tokens) for tokens in (1, 4, 8, 16, 512)},
        "1, bfloat16": ("dense", "bfloat16", 1),
        "4, bfloat16": ("dense", "bfloat16", 4),
        "1, by expert": ("expert", "float16", 1),
        "512, by expert": ("expert", "float16", 512),
    }
    lines = []
    for format in dict.fromkeys(row["format"] for row in report["products"]):
        rows = [row for row in report["products"] if row["format"] == format]
        cycles = [find(rows, layer=a, dtype=b, tokens=c)["cycles"] for a, b, c in columns.values()]
        cells = [f"{count:.2f}" if count < 100 else f"{count:.0f}" for count in cycles]
        lines.append([f"`{format}`", f"{rows[0]['budget']:.1f}", *cells, *most_registers(rows)])
    header = ["Cycles a weight, by tokens", "Budget", *columns, "Registers", "Spills"]
    versions = "Counted with Mesa {mesa} and clang {clang}:".format(**report)
    return f"{versions}\n\n{table(header, lines)}"


def apple_kernels() -> str:
    rows = read("apple-cost")["kernels"]
    lines = [
        [f"`{family}`", job, *most_registers([row for row in rows if row["family"] == family])]
        for family, job in APPLE_KERNELS.items()
    ]
    others = [row for row in rows if row["family"] not in APPLE_KERNELS]
    lines.append(["the others", "fused products, norms and the rest", *most_registers(others)])
    return table(["Kernel", "Job", "Registers", "Spills"], lines, labels=2)


BLOCKS: dict[str, Callable[[], str]] = {
    "headline": headline,
    "gpu-run": gpu_run,
    "gpu-decode": partial(gpu_table, "decode"),
    "gpu-prefill": partial(gpu_table, "prefill"),
    "gpu-products": gpu_products,
    "gpu-experts": lambda: times_by_tokens(in_bfloat16(gpu_rows("moe"))),
    "gpu-attention": lambda: times_by_tokens(gpu_rows("kv_attention")),
    "gpu-training": gpu_training,
    "gpu-serving": gpu_serving,
    "cpu": cpu_runs,
    "streaming": streaming,
    "drafting-steps": drafting_steps,
    "drafting-gains": drafting_gains,
    "apple-products": apple_products,
    "apple-kernels": apple_kernels,
    "quality": quality,
    "quantizers": quantizers,
    "calibration": calibration,
    "cache-quality": cache_quality,
}


def with_figures(page: str) -> str:
    def fill(found: re.Match[str]) -> str:
        return f"<!-- figures: {found[1]} -->\n\n{BLOCKS[found[1]]()}\n\n<!-- end -->"

    return MARKED.sub(fill, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_figures(path.read_text("utf-8")), "utf-8")
    draw_pictures(read(GPU_REPORT), ROOT / "docs" / "pictures")
    plot_quantizers(comparisons(), ROOT / "docs" / "pictures" / "kl-by-size.svg")
