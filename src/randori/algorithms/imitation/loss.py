"""The loss of imitation, and the measures of how well it is going."""

from dataclasses import dataclass, field

import numpy as np
import torch

from randori.nets.network import Network
from randori.toolkit import Batch


@dataclass
class Scorecard:
    """Means over every batch that it is shown, weighted by each row's `advantages`.

    A row is to be like its teacher's odds if it has any, and otherwise like its sample.
    """

    network: Network
    _sums: dict[str, float] = field(default_factory=dict)
    _weight: float = 0.0

    def loss(self, batch: Batch, value_weight: float, entropy_bonus: float) -> torch.Tensor:
        """The mean over `batch` of weight * (policy loss + value loss - entropy)."""
        network, head = self.network, self.network.head
        outputs, values, _ = network(batch.inputs)
        masks = None if batch.masks is None else network.tensor(batch.masks)
        log_probs, entropies = head.score(outputs, masks, network.tensor(batch.samples))
        losses = -log_probs
        if batch.teacher_odds is not None:
            losses = head.divergence(outputs, masks, network.tensor(batch.teacher_odds), True)
        errors = 0.5 * (values - network.tensor(batch.targets)).square()

        terms = {"policy_loss": losses, "entropy": entropies, "value_loss": errors}
        rows = {name: each.numpy(force=True) for name, each in terms.items()}
        if not value_weight:
            del rows["value_loss"]
        gaps = head.likeliest(outputs.numpy(force=True), batch.masks) - batch.samples
        if discrete := len(head.edges) - 1:
            rows["accuracy"] = (gaps[:, :discrete] == 0).all(axis=1)
        if head.parts > discrete:
            rows["action_error"] = np.abs(gaps[:, discrete:]).mean(axis=1)
        self._weight += float(batch.advantages.sum(dtype=float))
        for name, each in rows.items():
            total = float((each * batch.advantages).sum(dtype=float))
            self._sums[name] = self._sums.get(name, 0.0) + total

        whole: torch.Tensor = losses + value_weight * errors - entropy_bonus * entropies
        return (whole * network.tensor(batch.advantages)).mean()

    def means(self) -> dict[str, float]:
        """As metrics."""
        return {name: total / self._weight for name, total in self._sums.items()}

    def as_validation(self) -> dict[str, float]:
        """The same, for rows that have not been learned from."""
        means = self.means().items()
        return {f"validation_{name.removeprefix('policy_')}": mean for name, mean in means}
