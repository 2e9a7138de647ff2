"""Early stopping: what the validations so far say about going on."""

from dataclasses import dataclass, field

from randori.base.types import State

_LEAST_GAIN = 1e-3  # Of the loss. Without it, a loss that tends to 0 would never stop improving.


@dataclass
class Verdicts:
    """`best` and `latest` are the metrics of validations."""

    latest: dict[str, float] = field(default_factory=dict)
    best: dict[str, float] = field(default_factory=dict)
    best_weights: State | None = None
    stale: int = 0  # Validations in a row with no real gain.
    lr_share: float = 1.0  # It halves at each of those.
    goal: float | None = None  # A loss below this is a real gain.
    terms: list[float | None] = field(default_factory=list)

    def hold_to(self, terms: list[float | None]) -> None:
        """Go on under these settings. If they are new, the count and the rate begin afresh."""
        if terms != self.terms:
            self.terms, self.stale, self.lr_share = terms, 0, 1.0

    def note(self, metrics: dict[str, float], weights: State) -> None:
        """Count a validation of `weights`."""
        self.latest, loss = metrics, metrics["validation_loss"]
        if not self.best or loss <= self.best["validation_loss"]:
            self.best, self.best_weights = metrics, weights
        if self.goal is None or loss < self.goal:
            self.goal, self.stale = loss - _LEAST_GAIN, 0
        else:
            self.stale, self.lr_share = self.stale + 1, self.lr_share / 2

    @property
    def has_worsened(self) -> bool:
        """Whether the latest validation is not the best."""
        return self.latest != self.best

    def metrics(self, with_best: bool) -> dict[str, float]:
        """Those of the latest validation, and if they are wanted the chief ones of the best."""
        chief = "validation_loss", "validation_accuracy", "validation_action_error"
        return self.latest | {
            f"best_{name}": self.best[name] for name in chief if name in self.best and with_best
        }
