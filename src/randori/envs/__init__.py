"""The batched environment shape, the adapters onto it, and the compiled environments."""
