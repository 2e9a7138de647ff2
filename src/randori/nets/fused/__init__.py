"""Compiled forward and backward passes for small networks on the CPU."""
