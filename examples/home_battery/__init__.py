"""A home with solar panels and a battery, and the rule that controls it today."""

from home_battery.rule import rule
from home_battery.simulator import BatteryConfig, HomeBattery

__all__ = ["BatteryConfig", "HomeBattery", "rule"]
