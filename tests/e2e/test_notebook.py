"""examples/notebook.ipynb, in a real kernel. Like `make demo`, it downloads MovieLens 100K."""

import shutil

import nbformat
from nbclient import NotebookClient

from tests.support.processes import REPOSITORY


def test_it_goes_from_a_data_frame_to_titles_and_shows_progress(tmp_path):
    shutil.copy(REPOSITORY / "examples/demo.py", tmp_path)
    notebook = nbformat.read(REPOSITORY / "examples/notebook.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    _, training, recommended, similar = (
        cell.outputs for cell in notebook.cells if cell.cell_type == "code"
    )
    assert "Epoch 2: loss" in training[0].data["text/html"]
    assert "served" in training[-1].data["text/plain"]
    assert recommended[0].data["text/html"].count("<tr") == 6
    assert "Return of the Jedi" in similar[0].data["text/plain"]
