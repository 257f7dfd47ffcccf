"""Whether a target is still the chip for which its errors were measured."""

from hashlib import blake2b

import msgspec

from npusim.target.keys import flatten, target_keys
from npusim.target.spec import Target

# These change no cycle count of a lowered graph.
_IGNORED = (
    "name",
    "description",
    "calibration",
    "sources",
    "energy",
    "dram.bytes",
    "weights.formats",
    "stack.checkpoint_amp",
)


def fingerprint(target: Target) -> str:
    """A hash of the keys that are not at their defaults, so that a new key of npusim leaves it alone."""
    keys = target_keys()
    stated = {
        name: value
        for name, value in flatten(target).items()
        if name not in _IGNORED
        and name.partition(".")[0] not in _IGNORED
        and (name not in keys or value != keys[name].default)
    }
    return "h" + blake2b(msgspec.json.encode(stated, order="sorted"), digest_size=6).hexdigest()


def summary(target: Target) -> str:
    """All that is known about a target's accuracy, in one line."""
    calibration = target.calibration
    if not calibration.evidence:
        return calibration.statement
    errors = ", ".join(f"{entry.work} {entry.error:.1%}" for entry in calibration.evidence)
    if not is_as_measured(target):
        return f"extrapolated: keys have changed since the calibration, whose held-out errors were {errors}"
    return f"held-out error: {errors}"


def is_as_measured(target: Target) -> bool:
    return target.calibration.fingerprint == fingerprint(target)
