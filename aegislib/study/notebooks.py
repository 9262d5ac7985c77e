"""Running the numbered notebooks through papermill."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

import nbformat
import papermill

from aegislib.errors import InputError
from aegislib.files import replacing, shipped


def notebook_paths(only: str | None = None) -> list[Path]:
    """In running order: the overview comes last, since it gathers the others' verdicts. only: "10,11"."""
    found = {path.name[:2]: path for path in sorted(shipped("notebooks").glob("[0-9][0-9]_*.ipynb"))}
    wanted = [part.strip()[:2].zfill(2) for part in only.split(",")] if only else list(found)
    if unknown := [number for number in wanted if number not in found]:
        raise InputError(f"there is no notebook {unknown[0]}: choose from {', '.join(found)}")
    return [found[number] for number in sorted(set(wanted), key=lambda number: (number == "00", number))]


def is_lesson(notebook: Path) -> bool:
    """A lesson runs live, and stores no results."""
    return notebook.stem.endswith("_lesson")


def execute(notebook: Path, copy: Path, parameters: dict[str, Any]) -> None:
    """Run `notebook`, and only if it succeeds save it with its outputs as `copy`. Its stderr is passed on."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    os.environ.setdefault("AEGIS_PROGRESS", str(int(sys.stderr.isatty())))
    try:
        executed = papermill.execute_notebook(
            notebook,
            None,
            parameters,
            kernel_name="python3",
            progress_bar=False,
            stderr_file=sys.stderr,
            extra_arguments=["--IPKernelApp.log_level=CRITICAL", "--HistoryManager.enabled=False"],
        )
    except papermill.PapermillExecutionError as error:
        if error.ename == "InputError":
            raise InputError(error.evalue) from None
        raise
    if parameters["mode"] == "render":  # so that the copy renders the committed results, wherever it is put
        executed.cells = [cell for cell in executed.cells if "injected-parameters" not in cell.metadata.get("tags", ())]
    for cell in executed.cells:  # progress bars and timings mean nothing once saved
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if "folded" in cell.metadata.get("tags", ()):  # JupyterLab then shows its output, and its code on a click
            cell.metadata["jupyter"] = {"source_hidden": True}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    executed.metadata.pop("papermill", None)
    with replacing(copy) as scratch:
        nbformat.write(executed, scratch)
