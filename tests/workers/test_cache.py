"""The repair of Triton's cache. Compiling for a GPU needs none, but a process without the interpreter."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import os, sys
from pathlib import Path
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from lightning_fastpath._compat import inductor
from lightning_fastpath.workers import cache

@triton.jit
def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)

def build(value):
    source = triton.compiler.ASTSource(fill, {"out": "*fp32", "VALUE": "constexpr"}, {"VALUE": value})
    return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]

folder = cache.shared_triton_folder() if sys.argv[1] == "ranks" else inductor.triton_folders(0)[1]
os.environ["TRITON_CACHE_DIR"] = folder
expected = build(1)
(damaged,) = Path(folder).glob("*/fill.json")
build(2)
(sound,) = set(Path(folder).glob("*/fill.json")) - {damaged}
damaged.write_text("{")
try:
    build(1)
except ValueError:
    with cache.rebuilding(0):
        assert build(1) == expected
    assert sound.exists() and not list(Path(inductor.cache_folder()).glob("fastpath-*"))
    assert os.environ["TRITON_CACHE_DIR"] == folder and build(1) == expected and damaged.exists()
    print("repaired")
"""


@pytest.mark.parametrize("shared_by", ["one process", "ranks"])
def test_a_damaged_kernel_is_rebuilt_and_the_others_stay(tmp_path, shared_by):
    pytest.importorskip("triton")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    ran = subprocess.run([sys.executable, program, shared_by], env=environment, capture_output=True, text=True)
    assert ran.stdout == "repaired\n", ran.stderr
