"""The notebook that lies beside a policy, and repeats the run that made it. Writing it needs no kernel."""

import json
from pathlib import Path
from typing import Any

INTRODUCTION = """# The run that made this policy

Run this notebook to repeat it, on the same files and with the same settings. It replaces the policy, `metrics.json`
and `report.html` in `policy_folder`."""
RUN = """import aegislib
from aegislib.policy.report import save_with_report
from aegislib.policy.summary import summary_text

policy = aegislib.tune(flows, **options)
save_with_report(policy, policy_folder)
print(summary_text(policy.metrics))"""


def rerun_notebook(flows: list[str] | None, options: dict[str, Any], folder: Path, summary: str) -> str:
    """As JSON. Its paths are absolute, so that it runs from any folder. summary: what this run printed."""

    def absolute(paths: list[str] | None) -> list[str] | None:
        return paths and [str(Path(path).absolute()) for path in paths]

    options = options | {name: absolute(paths) for name, paths in options.items() if isinstance(paths, list)}
    parameters = {"flows": absolute(flows), "options": options, "policy_folder": str(folder.absolute())}
    code: dict[str, Any] = {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": []}
    cells: list[dict[str, Any]] = [
        {"cell_type": "markdown", "metadata": {}, "source": INTRODUCTION},
        code
        | {
            "metadata": {"tags": ["parameters"]},
            "source": "\n".join(f"{name} = {value!a}" for name, value in parameters.items()),
        },
        code | {"source": RUN, "outputs": [{"output_type": "stream", "name": "stdout", "text": summary + "\n"}]},
    ]
    notebook = {
        "cells": [cell | {"id": f"cell-{k}"} for k, cell in enumerate(cells)],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    return json.dumps(notebook, indent=1) + "\n"
