"""Tools for a game's developer and its playtesters: `play`, `view` and `balance`."""
