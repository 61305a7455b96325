"""Runs the benchmarks one after another, and writes their results and tables into benchmark-results/.

Those that are not named keep their last results. It exits with 1 if one fails or misses a target.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import digits_for, spread, verdict

ROOT = Path(__file__).parents[1]
RESULTS, DOCS = ROOT / "benchmark-results", ROOT / "docs"
PAGE, PUBLISHED_ROWS = "benchmarks.md", DOCS / "benchmarks.jsonl"
WITH_PEERS = ("disk", "ttft", "serving")
WITH_TRACE = ("trace", "checkpoints")
NAMES = (
    "paced",
    "node",
    "service",
    "tight_ram",
    "worth",
    "worth_real",
    "drives",
    *WITH_PEERS,
    "sglang_ttft",
    "audit_gap",
    "audits",
    "compression",
    "memory",
    "records",
    "packs",
    "shared",
    "encryption",
    "warm_log",
)


def run(name: str, arguments: list[str]) -> bool:
    print(f"\n== {name}", flush=True)
    python = ROOT / (".venv-peers" if name in WITH_PEERS else ".venv") / "bin/python"
    (path := RESULTS / f"{name}.jsonl").unlink(missing_ok=True)
    environment = os.environ | {"BENCHMARK_RESULTS": str(path)}
    command = ["benchmarks.worth", "--real"] if name == "worth_real" else [f"benchmarks.{name}"]
    return not subprocess.call([python, "-m", *command, *arguments], cwd=ROOT, env=environment)


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def table(rows: list[dict]) -> str:
    """The results alone. The measurements that explain them stay in the results file."""
    lines = ["| Measurement | Median (lowest-highest) | Target |", "|---|---|---|"]
    for row in (it for it in rows if "at_least" in it):
        figure = f"{spread(row['values'], digits_for(row['values']))} {row['unit']}".replace(" x", "x").strip()
        lines.append(f"| {row['name']} | {figure} | {verdict(row['values'], row['at_least'], row['at_most'])[1]} |")
    return "\n".join(lines)


def page_with(results: dict[str, list[dict]]) -> str:
    """The manual's page, with each table that there are results for made anew."""
    page = (DOCS / PAGE).read_text()
    for name, rows in results.items():
        marked = f"<!-- {name} -->\n{table(rows)}\n<!-- end -->"
        page = re.sub(rf"<!-- {name} -->.*?<!-- end -->", lambda _, marked=marked: marked, page, flags=re.DOTALL)
    return page


def publish(results: dict[str, list[dict]]) -> None:
    rows = [row for row in read_rows(PUBLISHED_ROWS) if row["benchmark"] not in results]
    for name, new_rows in results.items():
        rows += [{"benchmark": name, **row, "values": [float(f"{it:.5g}") for it in row["values"]]} for row in new_rows]
    rows.sort(key=lambda row: row["benchmark"])
    PUBLISHED_ROWS.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (DOCS / PAGE).write_text(page_with(results))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES + WITH_TRACE)}; by default all")
    parser.add_argument("--trace", type=Path, help="a trace in Mooncake's format, for the last two")
    parser.add_argument("--publish", action="store_true", help="run nothing, and copy the last results into docs/")
    options = parser.parse_args()
    known = {name: ["--peers"] if name == "ttft" else [] for name in NAMES}
    if options.trace:
        known["trace"] = known["checkpoints"] = [str(options.trace)]
    if unknown := [name for name in options.names if name not in known]:
        parser.error(
            f"{unknown[0]} needs --trace FILE" if unknown[0] in WITH_TRACE else f"there is no benchmark {unknown[0]!r}"
        )

    RESULTS.mkdir(exist_ok=True)
    short = [name for name in (() if options.publish else options.names or known) if not run(name, known[name])]
    results = {path.stem: read_rows(path) for path in RESULTS.glob("*.jsonl")}
    if options.publish:
        publish(results)
    else:
        (RESULTS / PAGE).write_text(page_with(results))
    print(f"\nThe tables are in {(DOCS if options.publish else RESULTS) / PAGE}.")
    sys.exit(f"Failed or missed a target: {', '.join(short)}" if short else 0)


if __name__ == "__main__":
    main()
