import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from tests.support.imatrix import FOLDER, KINDS, TEXT, WINDOW_TOKENS, WINDOWS, model_of
from tests.support.models import SMOLLM2

sources, programs = (Path(argument).resolve() for argument in sys.argv[1:])
for kind in KINDS:
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.run, cwd=folder, check=True)
        model_of(kind).save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
        Path(folder, "text.txt").write_text(TEXT)
        converter = [sys.executable, sources / "convert_hf_to_gguf.py"]
        run([*converter, ".", "--outtype", "f32", "--outfile", "model.gguf"])
        flags = f"-m model.gguf -f text.txt -c {WINDOW_TOKENS} --chunks {WINDOWS} --process-output"
        for form in ("gguf", "dat"):
            output = ["--output-format", form, "-o", FOLDER / f"{kind}.{form}"]
            run([programs / "llama-imatrix", *flags.split(), "-t", "1", *output])
