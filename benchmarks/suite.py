"""Runs the benchmarks one after another, and writes their tables and plot into benchmark-results/.

Those that are not named keep their last results. It exits with 1 if one fails or misses a target.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import digits_for, spread, verdict
from benchmarks.plot import draw

ROOT = Path(__file__).parents[1]
RESULTS, DOCS = ROOT / "benchmark-results", ROOT / "docs"
PAGE, PLOT = "benchmarks.md", "benchmarks.png"
WITH_PEERS = ("disk", "ttft", "serving", "worth_real")
WITH_TRACE = ("trace", "checkpoints")
NAMES = (
    *WITH_PEERS,
    "sglang_ttft",
    "paced",
    "node",
    "service",
    "worth",
    "audit_gap",
    "audits",
    "system_calls",
    "routines",
    "transfer",
    "compression",
    "memory",
    "scale",
    "records",
    "packs",
    "media",
    "shared",
    "valkey",
    "encryption",
    "migration",
    "inspection",
    "warm_log",
)


def run(name: str, arguments: list[str]) -> bool:
    print(f"\n== {name}", flush=True)
    python = ROOT / (".venv-peers" if name in WITH_PEERS else ".venv") / "bin/python"
    (path := RESULTS / f"{name}.jsonl").unlink(missing_ok=True)
    environment = os.environ | {"BENCHMARK_RESULTS": str(path)}
    command = ["benchmarks.worth", "--real"] if name == "worth_real" else [f"benchmarks.{name}"]
    return not subprocess.call([python, "-m", *command, *arguments], cwd=ROOT, env=environment)


def table(results: list[dict]) -> str:
    """Results first, in bold, and then the measurements that explain them."""
    rows = ["| Measurement | Median (lowest-highest) | Target |", "|---|---|---|"]
    for result in sorted(results, key=lambda result: "at_least" not in result):
        values, name, unit = result["values"], result["name"], result["unit"]
        figure = f"{spread(values, digits_for(values))} {unit}".replace(" x", "x").strip()
        target = verdict(values, result.get("at_least"), result.get("at_most"))[1]
        rows.append(f"| {name} | {f'**{figure}**' if 'at_least' in result else figure} | {target} |")
    return "\n".join(rows)


def write(results: dict[str, list[dict]]) -> None:
    """The manual's page, with each table that there are results for made anew."""
    page = (DOCS / PAGE).read_text()
    for name, rows in results.items():
        marked = f"<!-- {name} -->\n{table(rows)}\n<!-- end -->"
        page = re.sub(rf"<!-- {name} -->.*?<!-- end -->", lambda _, marked=marked: marked, page, flags=re.DOTALL)
    (RESULTS / PAGE).write_text(page)
    if {"disk", "ttft"} <= results.keys():
        draw(results["disk"], results["ttft"], RESULTS / PLOT)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES + WITH_TRACE)}; by default all")
    parser.add_argument("--trace", type=Path, help="a trace in Mooncake's format, for the last two")
    parser.add_argument("--publish", action="store_true", help="run nothing, and copy the last results into docs/")
    options = parser.parse_args()
    known = {name: ["--peers"] if name in ("disk", "ttft") else [] for name in NAMES}
    if options.trace:
        known["trace"] = known["checkpoints"] = [str(options.trace)]
    if unknown := [name for name in options.names if name not in known]:
        parser.error(
            f"{unknown[0]} needs --trace FILE" if unknown[0] in WITH_TRACE else f"there is no benchmark {unknown[0]!r}"
        )

    RESULTS.mkdir(exist_ok=True)
    short = [name for name in (() if options.publish else options.names or known) if not run(name, known[name])]
    write({path.stem: list(map(json.loads, path.read_text().splitlines())) for path in RESULTS.glob("*.jsonl")})
    for name in (PAGE, PLOT) if options.publish else ():
        if (RESULTS / name).exists():
            shutil.copyfile(RESULTS / name, DOCS / name)
    print(f"\nThe tables are in {(DOCS if options.publish else RESULTS) / PAGE}.")
    sys.exit(f"Failed or missed a target: {', '.join(short)}" if short else 0)


if __name__ == "__main__":
    main()
