"""The services that are built in."""

import importlib
import importlib.util
from pathlib import Path
from typing import Protocol, cast

from randori.base.errors import missing_extra, needs_extra
from randori.tracking.tracker import Stored, Tracker

SERVICES = {"mlflow": "MLflow", "wandb": "Weights & Biases"}  # Each is a module here, and an extra.


class Service(Protocol):
    """What each of those modules has. A `place` is a project, an experiment or one run."""

    def tracker(self, place: str) -> Tracker:
        """One that logs to `place`."""

    def search(self, place: str, where: str, most: int) -> list[Stored]:
        """The latest agent of each run in `place` that passes the filter, for up to `most` runs."""

    def download(self, stored: Stored, into: Path) -> None:
        """Fill an empty folder with what the tracker was given to store."""


def require_installed(name: str) -> None:
    """Say how to get a service's client if it is missing. This imports nothing."""
    if importlib.util.find_spec(name) is None:
        raise missing_extra(name, f"{SERVICES[name]} needs `{name}`")


def service(name: str) -> Service:
    """Import a service, and its client."""
    with needs_extra(name, SERVICES[name]):
        return cast(Service, importlib.import_module(f"{__package__}.{name}_service"))
