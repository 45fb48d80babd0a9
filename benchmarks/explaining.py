"""Measures how often `explain` is right, on simulated sweeps whose truth is known.

    python benchmarks/explaining.py [PART ...] [--seeds N] [--first-seed N]

`noise` counts the sweeps on pure noise that get any claim. `known` counts right and wrong claims on
test functions. `following` counts the rounds of `--next` that reach an optimum outside the range.
`budget` doubles sweeps, to check what was said of more trials.
The simulated sweeps are cached, so a run after a change to the analysis alone is quick.
"""

import argparse
import hashlib
import math
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from pathlib import Path
from random import Random
from statistics import median
from typing import Any, NamedTuple

import tunery as tn
from tunery.analysis.explanation import Explanation, explain

CACHE = Path(__file__).resolve().parent.parent / ".benchmark-cache" / "explaining"
CLAIMS = {"matters", "move_bound", "at_limit", "at_failures", "failure_region", "real_gain"}
CLAIMS |= {"move_bounds_first"}
STEPS = 9
Config = dict[str, Any]

PARAMETERS = {
    "lr": tn.Float(1e-5, 1e-1, log=True),
    "dropout": tn.Float(0, 0.5),
    "layers": tn.Int(2, 8),
    "optimizer": ["adam", "sgd", "lion"],
    "decay": tn.Float(1e-6, 1e-2, log=True),
    "momentum": tn.Float(0.5, 0.95, when={"optimizer": "sgd"}),
    "batch": [16, 32, 64, 128],
    "warmup": tn.Int(10, 1000, log=True),
    "clip": tn.Float(0.5, 5),
    "bias": [True, False],
}


@cache
def cache_folder() -> Path:
    """Return a folder that changes with any source file that could change a simulated sweep."""
    files = [Path(__file__), *sorted(Path(tn.__file__).parent.rglob("*.py"))]
    texts = (f.read_bytes() for f in files if f.parent.name != "analysis" and f.stem != "effects")
    return CACHE / hashlib.sha256(b"".join(texts)).hexdigest()[:12]


def space_of(count: int) -> Config:
    return dict(list(PARAMETERS.items())[:count])


def explained(
    name: str, seed: int, curve: Callable[..., Any], space: Config, **options: Any
) -> Explanation:
    """Simulate a sweep, or load it from the cache, and explain it."""
    file = cache_folder() / f"{name}-{seed}.pickle"
    if not file.exists():
        source = tn.simulate(curve, space, seed=seed, abort_after=0, **options)._source
        with source.reading() as state:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(
                pickle.dumps((state, {t.id: source.reports(t.id) for t in state.trials}))
            )
    state, reports = pickle.loads(file.read_bytes())
    return explain(state, reports.__getitem__)


def noise_curve(seed: int, steps: int) -> Callable[[Config], Iterator[tuple[float, Config]]]:
    """Return curves that ignore their config. The seed picks their tails, jitter and failures."""
    random = Random(seed)
    jitter, is_heavy = random.choice([0.1, 1, 5]), random.random() < 0.5
    failures = random.choice([0, 0.15])

    def curve(_: Config) -> Iterator[tuple[float, Config]]:
        level, fate = random.gauss(0, 1), random.random()
        if fate < failures / 2:
            raise RuntimeError("a random crash")
        for step in range(1, steps + 1):
            loss = level + random.gauss(0, jitter) + 1 / step
            yield 1, {"loss": math.nan if fate < failures else math.exp(loss) if is_heavy else loss}

    return curve


def on_noise(seeds: range) -> None:
    print("Pure noise: sweeps with any claim")
    kinds, claimed, total = Counter[str](), 0, 0
    for trials, count in (
        (10, 2),
        (20, 5),
        (30, 10),
        (50, 3),
        (50, 7),
        (100, 10),
        (200, 2),
        (200, 6),
    ):
        for steps in (1, STEPS):
            # Large sweeps take the most time, and so get fewer seeds.
            own, hits = seeds[: max(len(seeds) * 30 // max(trials, 30), 1)], 0
            for seed in own:
                options = {"max_steps": steps} if steps > 1 else {}
                name, mixed = (
                    f"noise-{trials}-{count}-{steps}",
                    seed * 10_000 + trials * 20 + count + steps,
                )
                found = explained(
                    name, mixed, noise_curve(mixed, steps), space_of(count),
                    minimize="loss", trials=trials, initial=[{"lr": 1e-3}], **options,
                )  # fmt: skip
                kinds.update(claims := {finding.kind for finding in found.findings} & CLAIMS)
                hits += bool(claims)
            stopping = "early stopping" if steps > 1 else "final values"
            print(
                f"  {trials:3} trials, {count:2} parameters, {stopping:14}  {hits} of {len(own)}",
                flush=True,
            )
            claimed, total = claimed + hits, total + len(own)
    print(f"  all: {claimed} of {total} ({claimed / total:.1%}) {dict(kinds)}")


def bowl(config: Config, best: float = -3) -> float:
    return (math.log10(config["lr"]) - best) ** 2 / 4


class Known(NamedTuple):
    """A function, the best value of each parameter that matters, and the bound to move."""

    loss: Callable[[Config], float]
    best: Config
    bound: tuple[str, str] | None = None
    failing: str | None = None
    parameters: int = 5


KNOWN = {
    "one log scale": Known(bowl, {"lr": 1e-3}),
    "three kinds": Known(
        lambda c: bowl(c) + (c["layers"] - 5) ** 2 / 12 + 0.5 * (c["optimizer"] != "adam"),
        {"lr": 1e-3, "layers": 5, "optimizer": "adam"},
    ),
    "past a bound": Known(
        lambda c: bowl(c, 0) / 3 + 2 * c["dropout"], {"lr": 0.1, "dropout": 0}, ("lr", "upper")
    ),
    "near a bound": Known(lambda c: bowl(c, -1.6), {"lr": 10**-1.6}),
    "interaction": Known(
        lambda c: (math.log10(c["lr"]) + 3) * (c["dropout"] - 0.25), {"lr": None, "dropout": None}
    ),
    "conditional": Known(
        lambda c: bowl(c) / 2 + (8 * (c["momentum"] - 0.8) ** 2 if "momentum" in c else 0.6),
        {"lr": 1e-3, "optimizer": "sgd", "momentum": 0.8},
        parameters=6,
    ),
    "divergence": Known(
        lambda c: math.nan if c["lr"] > 1e-2 else math.exp(bowl(c, -1)), {"lr": None}, failing="lr"
    ),
    "ten parameters": Known(
        lambda c: bowl(c) + 2 * c["dropout"], {"lr": 1e-3, "dropout": 0}, parameters=10
    ),
}


def curve_of(
    loss: Callable[[Config], float], seed: int, steps: int, noise: float = 0.05
) -> Callable[..., Any]:
    """Return curves that end at `loss`, with noise between runs and a random start."""
    random = Random(seed)

    def curve(config: Config) -> list[tuple[float, Config]]:
        final, start = loss(config) + random.gauss(0, noise), 1 + random.gauss(0, 0.2)
        return [(1, {"loss": final + start * (steps - n) / steps / n}) for n in range(1, steps + 1)]

    return curve


def on_known(seeds: range) -> None:
    print("Known functions: parameters named rightly and wrongly, ranges that hold the best value,")
    print("bounds moved rightly and wrongly, and failure regions found")
    for name, known in KNOWN.items():
        for trials in (20, 50):
            tally = Counter[str]()
            for seed in seeds:
                steps = STEPS if seed % 2 else 1
                found = explained(
                    f"{name}-{trials}", seed, curve_of(known.loss, seed, steps),
                    space_of(known.parameters), minimize="loss", trials=trials, max_steps=steps,
                )  # fmt: skip
                for finding in found.findings:
                    tally.update(_marks(finding.kind, finding.numbers, known))
            idle = (known.parameters - len(known.best)) * len(seeds)
            print(
                f"  {name:15}{trials} trials  named {tally['named']}/{len(known.best) * len(seeds)}"
                f"  wrongly {tally['wrongly']}/{idle}  ranges {tally['holds']}/{tally['ranges']}"
                f"  bounds {tally['moved']}/{len(seeds) * bool(known.bound)}"
                f"  wrongly {tally['mismoved']}"
                f"  regions {tally['region']}/{len(seeds) * bool(known.failing)}",
                flush=True,
            )


def _marks(kind: str, numbers: Config, known: Known) -> Iterator[str]:
    if kind == "matters":
        yield "named" if numbers["parameter"] in known.best else "wrongly"
        if (best := known.best.get(numbers["parameter"])) is not None:
            yield "ranges"
            if (
                best in numbers["values"]
                if "values" in numbers
                else numbers["low"] <= best <= numbers["high"]
            ):
                yield "holds"
    elif kind == "move_bound":
        # The interaction is best in two corners, so either bound of its parameters may move.
        is_corner = not known.failing and known.best.get(numbers["parameter"], 0) is None
        if not is_corner:
            yield "moved" if (numbers["parameter"], numbers["end"]) == known.bound else "mismoved"
    elif kind == "failure_region" and numbers["region"][0]["parameter"] == known.failing:
        yield "region"


def on_following(seeds: range) -> None:
    print("Following the next space, 25 trials a round: sweeps until lr is within a factor of 2")
    for name, best in (("10 times above", -3), ("100 times above", -2), ("100 times below", -8)):
        rounds = [_rounds_to(best, seed) for seed in seeds]
        print(f"  {name}: median {median(rounds):g}, all {sorted(rounds)}", flush=True)


def _rounds_to(best: float, seed: int, most: int = 5) -> float:
    space, earlier = space_of(3) | {"lr": tn.Float(1e-6, 1e-4, log=True)}, []
    curve = curve_of(lambda c: abs(math.log10(c["lr"]) - best) / 2 + c["dropout"], seed, STEPS)
    with tempfile.TemporaryDirectory() as folder:
        for count in range(1, most + 1):
            sweep = tn.simulate(
                curve, space, minimize="loss", trials=25, max_steps=STEPS, seed=seed * 10 + count,
                warm_start=earlier, path=f"{folder}/{count}",
            )  # fmt: skip
            if abs(math.log10(sweep.best.config["lr"]) - best) < math.log10(2):
                return count
            space, earlier = sweep.explain().next_space, [sweep.path]
    return math.inf


def on_budget(seeds: range) -> None:
    print("Doubling the trials, by what was said of more trials: sweeps that truly gained 0.02")
    gains: dict[str, list[bool]] = {}
    losses = {name: KNOWN[name].loss for name in ("one log scale", "three kinds")}
    losses["five parameters"] = lambda c: (
        losses["three kinds"](c)
        + 4 * (c["dropout"] - 0.2) ** 2
        + (math.log10(c["decay"]) + 4) ** 2 / 5
    )
    for name, trials, seed in product(losses, (16, 32), seeds):
        loss, steps = losses[name], STEPS if seed % 2 else 1
        curve, space = curve_of(loss, seed, steps, noise=0.005), space_of(5)
        with tempfile.TemporaryDirectory() as folder:
            options = {"minimize": "loss", "max_steps": steps, "seed": seed, "path": folder}
            sweep = tn.simulate(curve, space, trials=trials, **options)
            kind = next(each.kind for each in sweep.explain().findings if each.topic == "budget")
            before = loss(sweep.best.config)
            after = loss(tn.simulate(curve, space, trials=2 * trials, **options).best.config)
        gains.setdefault(kind, []).append(before - after > 0.02)
    for kind, gained in sorted(gains.items()):
        print(f"  {kind}: {sum(gained)} of {len(gained)}")


def main() -> None:
    parts = {
        "noise": (on_noise, 40),
        "known": (on_known, 10),
        "following": (on_following, 10),
        "budget": (on_budget, 16),
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (all)")
    parser.add_argument("--seeds", type=int, help="sweeps for each row")
    parser.add_argument("--first-seed", type=int, default=1000)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        measure, usual = parts[name]
        measure(range(arguments.first_seed, arguments.first_seed + (arguments.seeds or usual)))


if __name__ == "__main__":
    main()
