"""Steps environments with players in their seats, to collect experience."""
