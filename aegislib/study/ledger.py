"""Every notebook's claims in one table, and that table as a page that can be scanned."""

import json
from typing import Any

import pandas as pd

from aegislib.study.claims import FINDINGS, NOT_REPRODUCED, PARTLY, REPRODUCED, UNEARNED, with_kinds
from aegislib.study.run import Run

PAPERS = {"A": "AAPO", "B": "BRC-ASHADE-RF"}
HEADINGS = {
    "claim": "its own claims",
    "attacked": "the same claims, judged on attacked detection",
    "admitted": "faults that the paper reports itself",
    "ours": "questions that we added",
    "context": "context, which is not counted",
}
MARKS = {REPRODUCED: "🟩", PARTLY: "🟨", NOT_REPRODUCED: "🟥", UNEARNED: "🟦"}
MARKS |= {finding: MARKS[verdict] for verdict, finding in FINDINGS.items()}


def other_records(run: Run) -> dict[str, dict[str, Any]]:
    """The provenance of each of the other notebooks, by name."""
    paths = sorted((run.results / "provenance").glob("[0-9]*.json"))
    return {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in paths if path.stem != run.notebook}


def gathered(run: Run) -> pd.DataFrame:
    """The claims by id, in the papers' order, each with its kind."""
    names = [
        f"{name[:2]}_claims"
        for name, record in other_records(run).items()
        if f"{name[:2]}_claims.csv" in record["files"]
    ]
    table = pd.concat([run.borrow(name) for name in names], ignore_index=True)
    parts = table["id"].str.extract(r"([AB])(\d+)(\w*)").astype({1: int})
    return with_kinds(table.loc[parts.sort_values([0, 1, 2]).index].set_index("id"))


def _measured(ours: str, data: str) -> str:
    """A line for each dataset."""
    figures, names = ours.split("; "), data.split("; ")
    if len(figures) == len(names) > 1:
        return "<br>".join(f"{name}: {figure}" for name, figure in zip(names, figures, strict=True))
    return ours + (f" ({data})" if len(names) == 1 and data != "none" else "")


def as_markdown(ledger: pd.DataFrame, paper: str) -> str:
    """One paper's rows, by kind. Each id links to its notebook."""
    lines = []
    for kind, heading in HEADINGS.items():
        rows = ledger[ledger.index.str.startswith(paper) & (ledger["kind"] == kind)]
        if len(rows):
            lines += [
                "",
                f"### {PAPERS[paper]}: {heading}",
                "",
                "| Id | Item | The paper | We measure | Verdict | Its control |",
                "|---" * 6 + "|",
            ]
        for id, row in rows.iterrows():
            verdict = f"{MARKS.get(row['verdict'], '⬜')} {row['verdict']}"
            cells = [
                f"[{id}]({row['notebook']}.ipynb)",
                row["item"],
                row["paper"],
                _measured(row["ours"], row["data"]),
                verdict,
                row["control"] if pd.notna(row["control"]) else "",
            ]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)
