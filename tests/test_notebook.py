import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT, settings

INTERRUPTED = """
import os, signal
again = settings | {"output": "again", "train.max_steps": 200}
interrupt = lambda line: line["step"] == 2 and os.kill(os.getpid(), signal.SIGINT)
try:
    finetune.train(data=frame, overrides=again, callback=interrupt)
except finetune.Stopped as stopped:
    print(stopped.exit_code, len(list(finetune.Run("again").path.glob("checkpoints/step-*"))))
run
"""


@pytest.mark.slow
def test_the_colab_notebook_runs_in_a_real_kernel(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    notebook = nbformat.read(ROOT / "examples/colab.ipynb", 4)
    tagged = {tag: cell for cell in notebook.cells for tag in cell.metadata.get("tags", [])}
    tagged["install"].source, tagged["parameters"].source = "", f"settings = {settings(data__eval_fraction=0.05)!r}"
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert all(shown in html for shown in ("It fits.", "⟦", "<progress value=4 max=4>", "exact match", "Finished"))
    assert "130 1\n" in [output.get("text") for output in outputs]
    assert Path("my-model/model.safetensors").exists()
