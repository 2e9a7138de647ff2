"""Recorded play on disk: Minari datasets and game records, and the shards that are made of them."""
