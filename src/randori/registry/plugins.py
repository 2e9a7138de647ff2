"""Registers the ids of packages, such as MinAtar, that wait for Gymnasium to call them.

They declare a `gymnasium.envs` entry point, which Gymnasium has not loaded since version 1.0.
"""

from importlib import metadata

import gymnasium


def register_namespace(env_id: str) -> None:
    """Load the entry point named as the namespace of `env_id`, unless that has ids already."""
    namespace, slash, _ = env_id.rpartition(":")[2].partition("/")
    if not slash or any(spec.namespace == namespace for spec in gymnasium.registry.values()):
        return
    for plugin in metadata.entry_points(group="gymnasium.envs", name=namespace):
        register = plugin.load()
        if callable(register):  # Otherwise it is a module, whose import did the work.
            register()
