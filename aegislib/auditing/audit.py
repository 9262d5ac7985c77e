"""From a user's model and labelled flows to its figures under each attacker."""

from typing import Any

from aegislib.auditing.case import Case, prepare_audit
from aegislib.auditing.cheapest import cheapest_edits
from aegislib.auditing.leaning import leaning
from aegislib.auditing.written import FreeEdits
from aegislib.detectors.cap import checked_cap
from aegislib.errors import InputError
from aegislib.flows.sources import Flows
from aegislib.policy.effort import Effort
from aegislib.policy.measures import measure
from aegislib.policy.outcomes import RECALLS, alerts
from aegislib.policy.policy import METRICS_VERSION
from aegislib.policy.tuning import tune
from aegislib.policy.verdict import verdict
from aegislib.progress import progress

SIZED_ROWS = 1_000  # on which the cheapest edits, the kept inputs and the larger budgets are measured


def _tuned(case: Case, max_fpr: float, effort: Effort) -> dict[str, Any]:
    """What `tune` keeps on the same flows, or why it cannot say."""
    try:
        metrics = tune(thorough=False, max_fpr=max_fpr, queries=effort.lighter.queries, **case.tuning).metrics
    except InputError as error:
        return {"not_run": str(error)}
    return {name: metrics[name] for name in (*RECALLS, "false_positive_rate", "attackers", "attack_rows", "families")}


def _about(case: Case) -> dict[str, Any]:
    decision, names = case.detector.decision, [str(name).strip() for name in case.inputs.table.columns]
    return {
        "version": METRICS_VERSION,
        "model": {
            "kind": decision.model.kind,
            "decision": str(decision),
            "inputs": names,
            "inputs_guessed": case.inputs.guessed,
            "rewritten": [names[each.place] for each in case.detector.schema.rewriters],
            "proofs": bool(case.detector.sums),
            "auc": case.separation,
        },
        "threshold": decision.threshold,
        "meter": case.data.schema.meter.name,
        "sources": sorted(case.data.about["source"].unique()),
        "threat": str(case.threat),
        "not_covered": case.threat.not_covered,
        "chronological": case.data.has_times,
        "rows": case.account,
        "labels": case.labels,
        "seed": case.seed,
    }


def audit(
    model: Any,
    flows: Flows | None = None,
    *,
    threshold: float | None = None,
    max_fpr: float = 0.01,
    queries: int = Effort.queries,
    thorough: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Attack a model as it is deployed, on labelled flows that it did not train on. Returns the keys of metrics.json.

    model: an estimator or pipeline, an XGBoost or LightGBM booster, a torch module, or a function from a DataFrame to
        scores; or the path of an ONNX, XGBoost JSON or LightGBM text file; or "module:function".
    threshold: it alerts strictly above this score. By default it decides as its own `predict` would.
    inputs: its columns in order, if it takes a bare array. benign_class: which of its classes is benign.
    max_fpr: the false-positive rate that the verdict holds it to.
    thorough: also try larger budgets, and run `tune` on the same flows.
    The flows, their labels, the budget, `queries` and `seed` are given as to `tune`.
    """
    effort, max_fpr = Effort(queries, larger_budget_rows=SIZED_ROWS), checked_cap(max_fpr)
    with progress(None, "auditing", total=4) as steps:
        case = prepare_audit(model, flows, threshold=threshold, **options)
        detector, threat, data, seed = case.detector, case.threat, case.data, case.seed
        steps.update()
        free = {"free": FreeEdits(detector.schema, threat.budget, threat.clock)} if detector.schema.free.places else {}
        metrics = measure(detector, threat, data, effort, seed, budgets=thorough, further=free) | _about(case)
        steps.update()
        attacks = data.attacks.distinct()[0]
        caught = attacks[alerts(detector, attacks)]
        caught = caught.thinned(SIZED_ROWS, 0, seed) if len(caught) else caught
        metrics["cheapest_edits"] = cheapest_edits(detector, threat, caught)
        metrics["leans_on"] = leaning(detector, case.inputs, caught, data.benign.distinct()[0], seed)
        steps.update()
        metrics["tuned"] = _tuned(case, max_fpr, effort) if thorough else {"not_run": "a quick audit leaves it out"}
    metrics |= {"max_fpr": max_fpr, "queries": effort.queries}
    return {"verdict": verdict(metrics, max_fpr)} | metrics
