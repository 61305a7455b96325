"""Audits in a real engine: `python -m benchmarks.audits`.

Targets: 10,000 audits of valid KV raise no alarm, and the default share costs at most 0.5% of throughput.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_pace import paced_engine
from benchmarks.measure import Report, interleaved, ratios
from benchmarks.traffic import conversations, serve
from tests.rig import BLOCK, Engine, tiny_model, variations
from tests.vllm_connector.support import counters, settle

ENGINES = (("llama", {}), ("llama", variations.FP8), ("gemma3", {}), ("moe", {}))
PROMPTS = 100
EVERY_HIT_TARGET = 0.67  # half as much time again, of which a hundredth is 0.5%


def false_alarms(report: Report, folder: Path, count: int) -> None:
    """Each block is stored from one batch, and computed again in others with other neighbours and chunks."""
    rng, passed, failed = random.Random(0), 0, 0
    for number, (kind, arguments) in enumerate(ENGINES):
        arguments = arguments | {"dtype": "bfloat16", "max_num_batched_tokens": 200, "settings": {"audit": "100%"}}
        with Engine(tiny_model(kind), folder / str(number), **arguments) as engine:
            prompts = [rng.choices(range(3, 256), k=8 * BLOCK) for _ in range(PROMPTS)]
            engine.generate(prompts, 1)
            while (counts := engine.call(counters))["audits.passed"] < count / len(ENGINES):
                if counts["audits.failed"] or counts["audits.skipped"] > count:
                    break
                engine.call(settle)
                engine.forget()
                engine.generate([it[: rng.randrange(BLOCK + 1, 8 * BLOCK)] for it in rng.sample(prompts, PROMPTS)], 1)
            passed, failed = passed + counts["audits.passed"], failed + counts["audits.failed"]
    report.ratio("False alarms", [failed], at_most=0, unit="audits")
    report.ratio("Valid hits audited", [passed], at_least=count, unit="audits")


def cost(report: Report, folder: Path, rounds: int) -> None:
    """Every request hits. Checking all of them shows what checking a hundredth costs, which is below the noise."""
    talk, shares = conversations(100, [1024], seed=0), ("0", "100%")

    def seconds(engine: Engine) -> float:
        engine.call(settle)
        engine.forget()
        served = engine.call(serve, talk, 8, 8, False)
        if served.cached_tokens < 0.9 * served.prompt_tokens:
            sys.exit("the requests did not hit")
        return served.seconds

    with paced_engine(folder / "paced", settings={"load": "always"}) as engine:
        engine.call(serve, talk, 8, 1, True)

        def with_share(share: str) -> float:
            engine.call(_set_share, share)
            return seconds(engine)

        times = interleaved({share: lambda share=share: with_share(share) for share in shares}, rounds)
        if engine.call(counters)["audits.passed"] < 100 * rounds:
            sys.exit("the hits were not audited")
    report.ratio("Throughput at 100%, beside audit=0", ratios(times["0"], times["100%"]), at_least=EVERY_HIT_TARGET)


def _set_share(llm: object, share: str) -> None:
    """In one engine, so that nothing else differs."""
    from kvoffload.settings import parse_values
    from tests.rig.engine import scheduler_of

    value = parse_values({"audit": share})["audit"]
    scheduler_of(llm).connector.scheduler._auditing.auditor._share = lambda: value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audits", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as folder:
        false_alarms(report, Path(folder), arguments.audits)
        cost(report, Path(folder), arguments.rounds)
    report.finish()


if __name__ == "__main__":
    main()
