"""The simulator. A step is an hour, and the reward is minus that hour's cost."""

import math
from dataclasses import dataclass

import gymnasium
import numpy as np

OBSERVED = "charge", "price", "solar_kw", "load_kw", "sun_forecast", "hour_sin", "hour_cos"


@dataclass(frozen=True)
class BatteryConfig:
    days: int = 2
    capacity_kwh: float = 10.0
    power_kw: float = 3.0
    efficiency: float = 0.95  # Each way.
    export_price: float = 0.05
    wear_price: float = 0.02  # For each kWh that is discharged.


class HomeBattery(gymnasium.Env):
    """The action is the battery's power, from -1 (discharging fully) to 1 (charging)."""

    observation_space = gymnasium.spaces.Box(-20, 20, (len(OBSERVED),))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, config: BatteryConfig | None = None):
        self.config = config or BatteryConfig()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw = self.np_random.uniform
        case = {"sun": draw(0.1, 0.7), "demand": draw(0.6, 1.5), "peak_price": draw(0.3, 0.6)}
        self.case = case | (options or {})
        self.hour, self.stored_kwh = 0, 0.0
        return self.observe(), {}

    def step(self, action):
        config = self.config
        room, available = config.capacity_kwh - self.stored_kwh, self.stored_kwh * config.efficiency
        power = min(max(float(action[0]) * config.power_kw, -available), room / config.efficiency)
        self.stored_kwh += power * config.efficiency if power > 0 else power / config.efficiency
        grid = self.load - self.solar + power
        bill = grid * (self.price if grid > 0 else config.export_price)
        wear = config.wear_price * max(-power, 0)
        self.hour += 1
        is_over = self.hour >= 24 * config.days
        return self.observe(), -(bill + wear), False, is_over, {"bill": bill, "grid_kw": grid}

    def observe(self):
        """Draws the coming hour's weather and demand."""
        hour, case = self.hour % 24, self.case
        clouds, habits = self.np_random.lognormal(0, 0.2, 2)
        self.solar = 4 * case["sun"] * clouds * max(math.sin(math.pi * (hour - 6) / 13), 0)
        peaks = math.exp(-((hour - 7.5) ** 2) / 3) + 2 * math.exp(-((hour - 19) ** 2) / 6)
        self.load = case["demand"] * habits * (0.4 + peaks)
        self.price = 0.12 if hour < 6 else case["peak_price"] if 17 <= hour < 22 else 0.25
        angle, charge = 2 * math.pi * hour / 24, self.stored_kwh / self.config.capacity_kwh
        seen = charge, self.price, self.solar, self.load, case["sun"]
        return np.float32([*seen, math.sin(angle), math.cos(angle)])
