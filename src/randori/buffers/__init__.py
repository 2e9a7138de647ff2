"""Where experience is held: rollouts, replay buffers and sequences."""
