"""From a rule's logs to a controller that beats the rule on held-out cases."""

from home_battery import HomeBattery, rule
from home_battery.__main__ import write_cases, write_logs
from home_battery.simulator import OBSERVED

import randori

COLUMNS = {"episode": "home", "observation": OBSERVED, "action": "power", "reward": "saving"}


def main(steps=500_000, seed=0):
    write_logs("logs.csv")
    write_cases("cases.csv")
    with randori.Trainer(
        "bc", HomeBattery, {"columns": COLUMNS}, data="logs.csv", seed=seed
    ) as clone:
        clone.fit()
    with randori.Trainer("ppo", HomeBattery, init=clone.run, seed=seed) as better:
        better.fit(steps)

    test = {"cases": "cases.csv", "baseline": rule, "greedy": True}
    results = randori.evaluate(HomeBattery, [clone.run, better.run], **test)
    for each in results:
        low, high = each.difference_ci95
        print(f"{each.player} saves {each.difference:.2f} on the rule ({low:.2f} to {high:.2f}).")
    print("Wrote", randori.report(better.run, "runs/battery.html", env=HomeBattery, **test))
    return results


if __name__ == "__main__":
    main()
