"""`randori.import_sb3`: a model of Stable-Baselines3 as a run that has yet to train."""

import os
from collections.abc import Mapping
from typing import Any

from randori.agents.agent import Agent
from randori.base.errors import UsageError
from randori.base.paths import user_path
from randori.importing.sb3_agents import convert
from randori.importing.sb3_files import read_model, read_normaliser
from randori.importing.sb3_normalisation import seems_normalised
from randori.registry import environments
from randori.registry.environments import EnvLike
from randori.training.trainer import Trainer, require_outside


def import_sb3(
    file: str | os.PathLike[str],
    env: EnvLike,
    *,
    out: str | os.PathLike[str] | None = None,
    normaliser: str | os.PathLike[str] | None = None,
    env_args: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Agent:
    """The agent of a saved PPO, A2C, DQN, SAC or TD3, which is also written to any run `out`.

    Its spaces are those of `env`, and `normaliser` is its saved `VecNormalize`, or "none". No
    code in either file is run. A model that could not be reproduced exactly is refused.
    """
    model = read_model(user_path(file))
    is_file = normaliser not in (None, "none")
    statistics = read_normaliser(user_path(str(normaliser))) if is_file else None
    if overwrite and out is not None:
        for source in [file, str(normaliser)] if is_file else [file]:
            require_outside(user_path(source), user_path(out))
    with environments.opened(env, 1, env_args or {}) as opened:
        if opened.layout.seats > 1:
            raise UsageError("Stable-Baselines3 trains one agent. Give an environment with one.")
        algorithm, agent = convert(model, statistics, opened.layout.groups[0])
        if normaliser is None and seems_normalised(model, opened):
            raise UsageError(
                "This model seems to have trained with VecNormalize, without which it would act "
                "wrongly. Give that file as --normaliser, or none if you are sure."
            )
    if out is not None:
        gamma = model.data.get("gamma")
        config = {"gamma": gamma} if isinstance(gamma, float) else {}
        options: dict[str, Any] = {"out": out, "env_args": env_args, "overwrite": overwrite}
        Trainer(algorithm, env, config, init=agent, **options).close()
    return agent
