"""Lowered graph to tile program."""

from npusim.schedule.plans import Pin, Pins, parse_pins
from npusim.schedule.scheduler import schedule

__all__ = ["Pin", "Pins", "parse_pins", "schedule"]
