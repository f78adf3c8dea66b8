"""The notebook, in a real kernel, with the real sources compiled by `load()`."""

import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import voxloss

NOTEBOOK = Path(__file__).resolve().parents[2] / "examples" / "quickstart.ipynb"


def test_notebook_is_stored_without_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.slow
def test_notebook_runs_through_the_jit_path(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOSS_FORCE_JIT", "1")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "my cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(voxloss.__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK, as_version=4)

    nbclient.execute(notebook, cwd=tmp_path, timeout=900)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert "compiling the CPU kernels" in text
    assert "IndexError" in text and "still working" in text
    assert any("image/png" in output.get("data", {}) for output in outputs)

    code = """if True:
        import sys, voxloss
        voxloss.load(verbose=True)
        assert "torch.utils.cpp_extension" not in sys.modules
    """
    warm = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "my cache" in warm.stderr and "compiling" not in warm.stderr
