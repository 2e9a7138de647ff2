"""Other libraries' environments, and users' games, as batched environments."""
