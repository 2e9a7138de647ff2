"""What `train` does before PyTorch is imported, so that a run starts sooner."""

import contextlib
import gc
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from randori.base.child_process import ChildProcess, Parent
from randori.base.threads import cores

_WITH_PPO_KERNELS = "ppo", "impala", "mappo"
_PPO_FILE = Path(__file__).parents[1] / "learning/fused_ppo_epochs.py"


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Surround imports. They make very many lasting objects, and no garbage worth looking for."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def require_known_names(arguments: Mapping[str, Any]) -> None:
    """Refuse a mistyped algorithm or environment."""
    from randori.registry.algorithms import require_known_algorithm

    require_known_algorithm(arguments["algorithm"])
    if arguments["env"] and not _may_run_user_code(arguments):  # That may register the name.
        from randori.registry.env_ids import require_known_name

        require_known_name(arguments["env"])


def _may_run_user_code(arguments: Mapping[str, Any]) -> bool:
    """Code is named as `file.py:name`, or comes with a saved agent that is trusted."""
    names = "algorithm", "metrics", "callback", "evaluator", "init", "opponent", "track"
    values = [*map(arguments.get, names), *arguments["config"].values()]
    return bool(arguments.get("trust_code")) or any(":" in repr(value) for value in values)


@contextlib.contextmanager
def compiling_ahead(algorithm: str) -> Iterator[None]:
    """On a first run, compile the learner's kernels on another core while the actor's compile."""
    from randori.base.kernel_cache import is_yet_to_be_cached

    can_help = algorithm in _WITH_PPO_KERNELS and cores() > 1
    if not (can_help and is_yet_to_be_cached(_PPO_FILE, "_half_gradient")):
        yield
        return
    child = ChildProcess(_compile_ppo_kernels)
    try:
        yield
    finally:
        child.close()  # It exits as soon as its pipe closes.


def _compile_ppo_kernels(parent: Parent) -> None:
    parent.on_close(lambda: os._exit(0))
    logging.disable()
    gc.disable()
    with contextlib.suppress(Exception):  # The parent then compiles them, and reports any error.
        from randori.learning.fused_ppo_epochs import compile_kernels

        compile_kernels()
