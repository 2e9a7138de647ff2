"""Writes `logs.csv`, as the rule's logger would, and held-out `cases.csv`."""

import csv
from pathlib import Path

import numpy as np

from home_battery import HomeBattery, rule
from home_battery.simulator import OBSERVED


def write_logs(path, homes=200):
    """There is no final observation, and nothing marks an ending but a change of `home`."""
    env = HomeBattery()
    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["home", *OBSERVED, "power", "saving"])
        for home in range(homes):
            (observation, _), is_over = env.reset(seed=home), False
            while not is_over:
                action = rule(observation)
                following, reward, _, is_over, _ = env.step(action)
                writer.writerow([home, *(f"{x:.4f}" for x in (*observation, *action, reward))])
                observation = following


def write_cases(path, count=100):
    cases = np.random.default_rng(0).uniform([0.1, 0.6, 0.3], [0.7, 1.5, 0.6], (count, 3))
    np.savetxt(path, cases, "%.2f", ",", header="sun,demand,peak_price", comments="")


if __name__ == "__main__":
    write_logs("logs.csv")
    write_cases("cases.csv")
    print("Wrote logs.csv and cases.csv.")
