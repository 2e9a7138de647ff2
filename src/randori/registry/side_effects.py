"""Which environments are known only to simulate, so that more copies can be made unasked."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium

from randori.base import user_code
from randori.base.code_bundle import is_packaged
from randori.base.plain import is_plain
from randori.envs.builtin import BUILT_IN

_PURE_PACKAGES = {
    *("ale_py", "gymnasium", "gymnasium_robotics", "highway_env", "lbforaging", "magent2"),
    *("minatar", "minigrid", "mpe2", "pettingzoo", "popgym", "randori"),
}


def has_no_side_effects(env: Any, arguments: Mapping[str, Any], layers: Sequence[object]) -> bool:
    """Whether more copies of `env` may be built and stepped unasked.

    It must be a registered name whose `arguments` are plain data, and whose wrapper `layers` all
    come from packages that only simulate. Any other might take a licence, write a file or move a
    machine, and no replay of its episodes would show that.
    """
    if not isinstance(env, str) or user_code.is_reference(env) or not is_plain(arguments):
        return False
    modules = {type(each).__module__ for each in layers}
    for spec in (getattr(each, "spec", None) for each in layers):
        if not is_plain(getattr(spec, "kwargs", None)):
            return False
        entry_point = getattr(spec, "entry_point", None)
        if isinstance(entry_point, str):
            modules.add(entry_point.partition(":")[0])
        elif entry_point is not None:
            modules.add(getattr(entry_point, "__module__", ""))
    return all(is_packaged(each) and each.partition(".")[0] in _PURE_PACKAGES for each in modules)


def only_simulates(env: Any) -> bool:
    """Whether `env` is a name from a package that only simulates, judged without building it."""
    if not isinstance(env, str) or user_code.is_reference(env):
        return False
    prefix, _, rest = env.partition(":")
    if env in BUILT_IN or prefix == "openspiel":
        return True
    if prefix == "pettingzoo":
        return (rest.rpartition(":")[0] or prefix).partition(".")[0] in _PURE_PACKAGES
    entry_point = getattr(gymnasium.registry.get(env.rpartition(":")[2]), "entry_point", None)
    module = (
        entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", prefix)
    )
    return re.split("[.:]", module)[0] in _PURE_PACKAGES
