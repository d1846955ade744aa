"""Each notebook runs whole in a real kernel, with only its parameters replaced."""

import ast
import re
from base64 import b64decode
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.references import SMALL, save_reference
from tests.reporting.sweeps import shaped, write_scores, write_seeds, write_shape

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def execute(name, folder, **parameters):
    """The outputs that the notebook shows, as mappings from MIME types."""
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source += "".join(f"\n{key} = {value!r}" for key, value in parameters.items())
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return [output.data for output in outputs if "data" in output]


@pytest.mark.slow
def test_the_tour(tmp_path):
    # A small random GPT-2 stands in for the real one, which would add a minute.
    save_reference(tmp_path / "model", "gpt2")
    shown = execute("tour.ipynb", tmp_path, MODEL=str(tmp_path / "model"), SAMPLE=SMALL)
    assert sum("image/png" in output for output in shown) == 3
    assert any("dimension_only" in output.get("text/html", "") for output in shown)


@pytest.mark.slow
def test_the_sweep(tmp_path):
    write_seeds(tmp_path, "uniform", [3.1, 5.1, 4.2])
    write_seeds(tmp_path, "cosine", [2.1, 4.11, 3.19, "diverged"])
    write_scores(tmp_path, "quiz", lambda run: run.final_loss / 10)
    shown = execute("sweep.ipynb", tmp_path, ROOT=str(tmp_path), RIVAL="cosine", METRIC="quiz")
    assert sum("image/png" in output for output in shown) == 4
    statuses, scores, deltas = (output["text/html"] for output in shown if "text/html" in output)
    assert "diverged" in statuses
    assert "0.411" in scores
    assert "better where neither diverged" in deltas


@pytest.mark.slow
def test_the_sweep_shows_a_map_once_there_are_enough_shapes(tmp_path):
    places = {"uniform": (0, 0), "late": (0.3, 0), "early": (-0.3, 0), "ends": (0, 0.3)}
    for name, place in places.items():
        write_shape(tmp_path, name, shaped(*place), range(3))
    shown = execute("sweep.ipynb", tmp_path, ROOT=str(tmp_path), RIVAL="late")
    pictures = [b64decode(output["image/png"]) for output in shown if "image/png" in output]
    assert (tmp_path / "report-notebook/surface.png").read_bytes() in pictures


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_holds_no_logic_no_internal_name_and_no_stale_output(path):
    logic = (ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.For, ast.While, ast.If)
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "code":
            tree = ast.parse(cell.source.replace("%matplotlib inline", ""))
            assert not any(isinstance(node, logic) for node in ast.walk(tree))
            assert not re.search(r"(from|import) geoalloc\.", cell.source)
            assert not cell.outputs
