"""The `aegis` command's arguments. Exit status: 0 done, 2 bad input, 1 anything else."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from aegislib import __version__, commands
from aegislib.errors import InputError, NotSaved

PATH: dict[str, Any] = {"type": os.path.expanduser}  # a shell leaves the ~ in --out=~/file as it is
OPTIONS: dict[str, dict[str, Any]] = {
    "--profile": {
        "choices": ["quick", "standard", "paper"],
        "default": "quick",
        "help": "the study's size (default quick)",
    },
    "--only": {"metavar": "10,11", "help": "run just these notebooks"},
    "--data": {"metavar": "DIR", "help": "the folder of public datasets (default $AEGIS_DATA, or ./data)"},
    "--jobs": {"type": int, "default": 0, "metavar": "N", "help": "worker processes (default: one a core)"},
    "--scheduler": {"default": "", "metavar": "ADDRESS", "help": "run the sweeps on this Dask scheduler"},
    "--force": {"action": "store_true", "help": "compute again what is already stored"},
    "--max-fpr": {
        "type": float,
        "metavar": "RATE",
        "help": "the cap on the false-positive rate (default: 0.01, or a saved policy's)",
    },
    "--pad": {
        "type": int,
        "metavar": "BYTES",
        "help": "padding that a sender may add to each packet (default: 250, or a saved policy's)",
    },
    "--packets": {
        "type": int,
        "metavar": "N",
        "help": "packets that a sender may append (default: 10, or a saved policy's)",
    },
    "--delay": {
        "type": float,
        "metavar": "SECONDS",
        "help": "delay that a sender may add (default: 5, or a saved policy's)",
    },
    "--reshape": {
        "type": float,
        "metavar": "FACTOR",
        "help": "how far a sender may resize its flow and its reply; 1 only adds (default: 1.25, or a saved policy's)",
    },
    "--max-clean-drop": {
        "type": float,
        "metavar": "RATE",
        "help": "the most recall on unedited attacks that hardening may cost (default 0.03)",
    },
    "--benign-files": {**PATH, "nargs": "+", "metavar": "PATH", "help": "files or folders whose flows are all benign"},
    "--attack-files": {**PATH, "nargs": "+", "metavar": "PATH", "help": "the same for attacks; each file is a family"},
    "--hold-out": {
        **PATH,
        "nargs": "+",
        "metavar": "PATH",
        "help": "test on these whole files, and never train on them",
    },
    "--context": {
        "action": "store_true",
        "help": "also count the flows that start around each one; for whole logs with times and addresses",
    },
    "--alerts-only": {"action": "store_true", "help": "leave out the flows that do not alert"},
    "--jsonl": {"action": "store_true", "help": "write JSON lines with Elastic Common Schema's field names"},
    "--alerts-per-day": {
        "type": float,
        "metavar": "N",
        "help": "in place of --max-fpr, the most false alerts a day at the volume of these flows",
    },
    "--threshold": {"type": float, "help": "the model alerts strictly above this score (default: as it predicts)"},
    "--inputs": {"metavar": "A,B,C", "help": "the model's columns in order, if it does not name them itself"},
    "--benign-class": {"metavar": "CLASS", "help": "which of the model's classes is benign, if that is not plain"},
    "--quick": {"action": "store_true", "help": "leave out the larger budgets and the comparison with `aegis tune`"},
    "--eps": {"type": float, "help": "attack with a box of this share of each feature's range, in place of edits"},
    "--label": {
        "metavar": "COLUMN",
        "help": "the label column (default Label; without one, file names are the labels)",
    },
    "--benign": {
        "metavar": "PATTERN",
        "help": "a regular expression for benign labels (default: benign, normal, legitimate, 0, false)",
    },
    "--ignore": {"metavar": "PATTERN", "help": "a regular expression for labels to leave out"},
    "--format": {
        "metavar": "NAME",
        "help": "the meter, if the header does not tell; `table` for numbers that are not flows",
    },
    "--columns": {"metavar": "MAPPING", "help": "map another flow table: duration=dur:ms,fwd_packets=...,counts=ip"},
    "--dates": {"choices": ["day-first", "month-first"], "help": "how to read 03/07/2017"},
    "--queries": {"type": int, "metavar": "N", "help": "the evaluation attacker's queries a flow (default 2048)"},
    "--seed": {"type": int, "help": "moves the split, the training and the attackers (default 0)"},
}
LABELLING, BUDGET = "--label --benign --ignore --benign-files", "--pad --packets --delay --reshape"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "aegis", description="Measure how much of a detector's recall survives an adaptive attacker, and get it back."
    )
    top.add_argument("--version", action="version", version=f"aegislib {__version__}")
    verbs = top.add_subparsers(required=True, metavar="COMMAND")

    def verb(command: Any, options: str = "", *, policy: bool = False, flows: str = "") -> argparse.ArgumentParser:
        each = verbs.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        each.set_defaults(command=command)
        if policy:
            each.add_argument("folder", **PATH, metavar="DIR", help="the folder that `aegis tune` wrote")
        if command is commands.audit:
            each.add_argument(
                "model", metavar="MODEL", help="an ONNX, XGBoost JSON or LightGBM text file, or module:function"
            )
        if flows:
            files = "flow logs (CSV, Zeek, JSON lines, Parquet, xlsx), packet captures, or folders of them"
            files += "; or - for standard input" if command is commands.score else "; optional with --benign-files"
            # Not nargs="*", with which argparse takes no file after an option.
            each.add_argument("flows", **PATH, metavar=flows, nargs="+", help=files).required = (
                "--benign-files" not in options
            )
        for option in options.split():
            each.add_argument(option, **OPTIONS[option])
        return each

    tune = verb(
        commands.tune,
        f"--context --hold-out --max-fpr --max-clean-drop {BUDGET} --eps "
        f"{LABELLING} --attack-files --format --columns --dates --queries --seed",
        flows="FLOWS",
    )
    tune.add_argument(
        "--out", **PATH, required=True, metavar="DIR", help="where the policy, report.html and metrics.json go"
    )
    score = verb(commands.score, "--alerts-only --jsonl", policy=True, flows="FLOWS")
    score.add_argument(
        "--out",
        **PATH,
        required=True,
        metavar="FILE",
        help="the .csv or .jsonl file to write, which may end in .gz, or - for standard output",
    )
    evaluate = verb(
        commands.evaluate, f"{BUDGET} {LABELLING} --attack-files --queries --seed", policy=True, flows="FLOWS"
    )
    evaluate.add_argument("--out", **PATH, metavar="FILE", help="also write every figure here, as JSON")
    verb(commands.calibrate, f"--max-fpr --alerts-per-day {LABELLING}", policy=True, flows="BENIGN")

    audit = verb(
        commands.audit,
        f"--threshold --inputs --benign-class --quick --max-fpr {BUDGET} "
        f"{LABELLING} --attack-files --format --columns --dates --queries --seed",
        flows="FLOWS",
    )
    audit.add_argument("--out", **PATH, required=True, metavar="DIR", help="where report.html and metrics.json go")

    reproduce = verb(commands.reproduce, "--profile --only --data --jobs --scheduler --force")
    reproduce.add_argument("--out", **PATH, metavar="DIR", help="where results and figures go (default runs/PROFILE)")
    figures = verb(commands.figures, "--only")
    figures.add_argument(
        "folder",
        **PATH,
        metavar="DIR",
        nargs="?",
        help="a run's folder (default: the committed results, into runs/committed)",
    )
    verb(commands.verify).add_argument("folder", **PATH, metavar="DIR", help="the folder that `aegis reproduce` wrote")
    data = verb(commands.data, "--data")
    data.add_argument("action", choices=["list", "fetch", "verify"])
    data.add_argument("name", metavar="NAME", nargs="?", help="one dataset (default: all but the two large ones)")
    return top


def main(arguments: Sequence[str] | None = None) -> int:
    given = {name: value for name, value in vars(parser().parse_args(arguments)).items() if value is not None}
    # By default an OpenMP thread spins for milliseconds while it waits, which stalls its partner on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    notices = logging.StreamHandler()
    notices.setFormatter(logging.Formatter("aegis: %(message)s"))
    logging.getLogger("aegislib").addHandler(notices)
    try:
        return given.pop("command")(**given) or 0
    except (InputError, NotSaved, OSError) as error:
        print("aegis:", *str(error).splitlines(), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except MemoryError:
        print("aegis: out of memory: take a sample of the input", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("aegis: interrupted", file=sys.stderr)
        return 1
    finally:
        logging.getLogger("aegislib").removeHandler(notices)
