"""The batched environment interface, the adapters to it, and the built-in environments."""
