"""The controller to beat."""

import numpy as np

from home_battery.simulator import BatteryConfig


def rule(observation):
    """Store any spare solar power, and cover any shortfall. It never looks at the price."""
    _, _, solar_kw, load_kw, *_ = observation
    return np.clip([(solar_kw - load_kw) / BatteryConfig.power_kw], -1, 1)
