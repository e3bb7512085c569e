import sys
from pathlib import Path

import torch

from lightning_fastpath.cli import doctor
from tests.cli.records import run


def test_doctor_says_what_is_there_what_is_broken_and_how_to_get_the_rest(capsys, monkeypatch, tmp_path):
    Path("cache/graphs").mkdir(parents=True)
    Path("cache/graphs/code").write_bytes(bytes(3 * 2**20))
    Path("nvfuser_direct.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvfuser_direct", raising=False)
    monkeypatch.setitem(sys.modules, "amp_C", None)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    # Importing Thunder takes seconds, and has tests of its own.
    monkeypatch.setattr(doctor, "_CHECKS", [check for check in doctor._CHECKS if check[0] != "Thunder"])
    status, out, _ = run(capsys, "doctor")
    words = " ".join(out.split())
    assert status == 0
    assert "torch yes " in words and "Lightning yes " in words
    assert f"CUDA {'yes' if torch.cuda.is_available() else 'no'} " in words
    assert f"3 MiB in {tmp_path / 'cache'}" in words
    assert "C++ compiler no " in words and "no-such-compiler was not found" in words
    assert "nvFuser broken " in words and "undefined symbol" in words
    assert "APEX optimizers no " in words and "APEX_CUDA_EXT=1" in words
