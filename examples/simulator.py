"""A simulator that owns its loop, and calls Randori for each decision.

    randori serve --learn ppo --spaces examples/lander.toml --out runs/lander
    python examples/simulator.py

A lander falls from about 20 m. A soft touchdown pays up to 10, and fuel costs a little.
"""

import random
import statistics
import sys

from randori.client import Client, EpisodeLostError

TICK, GRAVITY, THRUST, MOST_TICKS = 0.2, 1.6, 4.0, 200


def land(episode):
    height, speed, reward, total = random.uniform(15, 25), 0.0, 0.0, 0.0
    for _ in range(MOST_TICKS):
        burn = episode.act([height, speed], reward)
        speed += (THRUST * burn - GRAVITY) * TICK
        height += speed * TICK
        reward = -0.05 * burn + (10 + 2 * speed if height <= 0 else 0)
        total += reward
        if height <= 0 or height > 40:
            break
    episode.end([height, speed], reward, truncated=0 < height <= 40)
    return total


def fly(url, episodes):
    returns = []
    with Client(url) as client:
        while len(returns) < episodes:
            try:
                returns.append(land(client.start()))
            except EpisodeLostError:
                print("The server was restarted, so that episode is lost.")
    return returns


if __name__ == "__main__":
    for _ in range(20):
        returns = fly(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000", 100)
        print(f"Mean return of 100 landings: {statistics.mean(returns):.2f}")
