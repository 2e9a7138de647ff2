"""Replays, then a clone, then a league, then the arena. Run it as: python examples/replays.py

A small tree search stands in for the people whose games you have. Your own would be a CSV file with
a column of moves.
"""

import tempfile
from pathlib import Path

import randori


def main(game="connect4", replays=5000, steps=4_000_000, games=200):
    print(f"Recording {replays:,} games, and cloning their player.")
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "games.csv")
        randori.record(game, "mcts:200", episodes=replays, out=data)
        with randori.Trainer("bc", game, data=data) as clone:
            clone.fit()  # It stops when the held-out games say so.

    print("Founding a league on the clone.")
    with randori.Trainer("ppo", game, league=True, init=clone.run) as league:
        league.fit(steps)

    players = [league.result["run"], clone.result["run"], "minimax:2", "random"]
    standings = randori.arena(game, players, games=games)
    for each in standings.ratings:
        print(f"{each.player:32} Elo {each.elo:5.0f}")
    print(f"See {randori.report([clone.run, league.run], 'runs/replays.html')}")
    return standings


if __name__ == "__main__":
    main()
