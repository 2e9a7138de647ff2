"""Offline data: Minari datasets and game records, and the store of frames made from them.

`frames` defines a recorded step. `minari_writing` and `record_writing` save episodes. `extraction`
reads either format (`minari_reading`; or `tables`, `cells`, `replaying` and `record_reading`) into
a `store` of shards, which `source` turns into shuffled `examples` for a learner.
"""
