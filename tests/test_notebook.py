import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient

import finetune
from tests.support import ROOT, pairs, settings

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
    assert "prediction_note" in html and any(output.get("text", "").startswith("served:") for output in outputs)
    assert Path("my-model/model.safetensors").exists()


def test_the_install_cell_leaves_the_loaded_pyarrow_in_place():
    import pyarrow
    from IPython.core.inputtransformer2 import TransformerManager

    (cell,) = (each for each in nbformat.read(ROOT / "examples/colab.ipynb", 4).cells if "%pip" in each.source)
    installs, names = [], {}
    shell = SimpleNamespace(run_line_magic=lambda _, line: installs.append(line.format(**names)))
    names["get_ipython"] = lambda: shell
    exec(TransformerManager().transform_cell(cell.source), names)
    assert "finetune-launcher" in installs[0] and installs[-1].endswith(f" pyarrow=={pyarrow.__version__}")


def test_a_pyarrow_that_was_upgraded_under_the_notebook_is_named(monkeypatch):
    import pandas
    import pyarrow

    pandas.DataFrame(pairs()).to_parquet("rows.parquet")
    monkeypatch.setattr(pyarrow, "__version__", "23.0.0")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    for path in ("rows.parquet", "someone/rows"):
        with pytest.raises(finetune.UsageError, match="(?s)had imported 23.0.0.*Restart"):
            finetune.data(overrides=settings(data__path=path))
