"""Simulations a second against mctx, with the same weights, each pinned to one core."""

from harness.common import HERE, execute, pin, python_of
from harness.tables import Figures, medians, spread, table

RULES = {"puct": "PUCT", "gumbel": "Gumbel"}
SIMULATIONS = 50


def both(seed, rule, with_model):
    pin()  # The peer inherits this.
    import numpy as np

    from subjects.search_model import Model, timing

    model = Model(seed, with_model, SIMULATIONS)
    model.save("weights.npz")
    arguments = "weights.npz", rule, "model" if with_model else "table"
    theirs = execute(python_of("jax"), HERE / "peers/mctx_peer.py", *arguments).json
    np.testing.assert_allclose(theirs["values"], model.roots().values[:, 0], atol=1e-4)
    ours = timing(model, rule)
    return ours | {"their_rate": theirs["rate"], "their_depth": theirs["depth"]}


@table("search", 3, compares_times=True)
def search(measurements):
    jobs = {
        f"{name}, {'with the model' if with_model else 'tree alone'}": (both, rule, with_model)
        for with_model in (True, False)
        for rule, name in RULES.items()
    }
    rows = []
    for name, runs in measurements.turns(jobs).items():
        ratios = [run["rate"] / run["their_rate"] for run in runs]
        depths = " / ".join(medians(runs, depth=".1f", their_depth=".1f"))
        rates = medians(runs, rate=",.0f", their_rate=",.0f")
        rows.append([name, *rates, spread(ratios, ".2f"), depths])
    header = "Simulations/s", "Randori", "mctx", "Ratio", "Depth"
    return Figures(header, rows)
