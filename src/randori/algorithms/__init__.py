"""Each algorithm is its settings, an actor and a learner."""
