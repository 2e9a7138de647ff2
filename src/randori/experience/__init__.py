"""What actors make of play: rollouts to learn from, and tallies to report."""
