"""The built-in tracking services, which are imported only when they are used."""

import importlib
import importlib.util
from pathlib import Path
from typing import Protocol, cast

from randori.base.errors import missing_extra, needs_extra
from randori.tracking.tracker import Stored, Tracker

SERVICES = {"mlflow": "MLflow", "wandb": "Weights & Biases"}  # Each has a module and an extra.


class Service(Protocol):
    """The interface of a service's module. A `location` is a project, experiment or run."""

    def tracker(self, location: str) -> Tracker:
        """A tracker that logs to `location`."""

    def search(self, location: str, where: str, max_runs: int) -> list[Stored]:
        """The latest agent of up to `max_runs` runs in `location` that pass the filter `where`."""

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
