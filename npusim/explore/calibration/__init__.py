"""Fitting keys of a target to measurements of a chip, and finding how well it then predicts others."""

from npusim.explore.calibration.cases import predict
from npusim.explore.calibration.measurements import Measurement, Work, hold_out, read_measurements
from npusim.explore.calibration.runner import Calibrated, Score, calibrate

__all__ = [
    "Calibrated",
    "Measurement",
    "Score",
    "Work",
    "calibrate",
    "hold_out",
    "predict",
    "read_measurements",
]
