"""Whether a target is still the chip for which its errors were measured."""

from hashlib import blake2b

import msgspec

from npusim.target.keys import flatten, target_keys
from npusim.target.spec import Target

# These change no cycle count of a lowered graph.
_IGNORED = (
    "name",
    "cores",  # the evidence states them
    "description",
    "calibration",
    "sources",
    "energy",
    "silicon",
    "dram.bytes",
    "weights.formats",
    "stack.checkpoint_amp",
)


def fingerprint(target: Target) -> str:
    """A hash of the keys that are not at their defaults, so that a new key of npusim leaves it alone."""
    keys = target_keys()
    stated = {
        name: _whole(value) if name.startswith("stacks.") else value
        for name, value in flatten(target).items()
        if name not in _IGNORED
        and name.partition(".")[0] not in _IGNORED
        and (name not in keys or value != keys[name].default)
    }
    return "h" + blake2b(msgspec.json.encode(stated, order="sorted"), digest_size=6).hexdigest()


def _whole(value: object) -> object:
    """A stack's keys have no declared type, and a file may hold 5e9 as an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def summary(target: Target) -> str:
    """All that is known about a target's accuracy, in one line."""
    calibration = target.calibration
    if not calibration.evidence:
        return calibration.statement
    if not is_as_measured(target):
        return "extrapolated: the target is no longer the one that was calibrated"
    return "held-out error: " + ", ".join(f"{entry.work} {entry.error:.1%}" for entry in calibration.evidence)


def is_as_measured(target: Target) -> bool:
    """Measurements may use some of a chip's cores, so the evidence states their number itself."""
    calibration = target.calibration
    measured = any(target.cores in entry.cores for entry in calibration.evidence)
    return measured and calibration.fingerprint == fingerprint(target)
