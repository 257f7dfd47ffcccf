"""Keys of format 1, which listed what a chip lacks, as those of format 2, which lists what it has."""

from collections.abc import Mapping
from typing import Any

from npusim.errors import NpusimError, suggest
from npusim.ir import definitions
from npusim.target.spec import ALL

RETIRED = {"types.missing": "types.native", "ops.missing": "ops.primitives"}

# All that format 1 knew. A type or an encoding that came later is not native on such a chip.
_TYPES = ("f32", "f16", "bf16", "i4", "u4", "i8", "u8", "i16", "i32", "i64", "bool")
_OPERANDS = ("f32", "f16", "bf16", "i8")
_DEFAULTS = {"types.missing": [], "weights.formats": [{"bits": 4}, {"bits": 8}]}


def renamed(keys: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Dotted keys, with those that format 2 spells otherwise replaced."""
    found = {}
    for name, value in keys.items():
        if name in RETIRED:
            primitives = [kind for kind, op in definitions().items() if not op.composite]
            known, nameable = (_TYPES, _TYPES) if name == "types.missing" else (primitives, definitions())
            if not isinstance(value, list | tuple):
                raise NpusimError(f"{where}: {name} = {value!r}; write a list, such as [{value!r}]")
            for entry in map(str, value):
                if entry not in nameable:
                    raise NpusimError(
                        f"{where}: {name} names the unknown '{entry}'; {suggest(entry, nameable)}"
                    )
            found[RETIRED[name]] = [entry for entry in known if entry not in value]
        elif name == "weights.formats" and isinstance(value, list | tuple):
            found[name] = list(map(_weight_rule, value))
        else:
            vouched = name.removeprefix("sources.")
            found[f"sources.{RETIRED[vouched]}" if vouched in RETIRED else name] = value
    return found | _composites(keys)


def _composites(keys: Mapping[str, Any]) -> dict[str, list[str]]:
    """A composite among the missing ops was decomposed, whatever `ops.composites` said."""
    every = [kind for kind, op in definitions().items() if op.composite]
    missing, listed = set(every).intersection(keys.get("ops.missing", ())), keys.get("ops.composites", [ALL])
    kept = [kind for kind in (every if ALL in listed else listed) if kind not in missing]
    return {"ops.composites": kept} if missing else {}


def implied(values: Mapping[str, Any]) -> dict[str, Any]:
    """What format 1 took for granted, beside the keys of a file and of those that it extends."""
    defaults = renamed(_DEFAULTS, "format 1")
    types = str(values.get("types.native", _TYPES))
    defaults |= {f"matrix.rate.{operand}": 1 for operand in _OPERANDS if repr(operand) in types}
    return {name: value for name, value in defaults.items() if name not in values}


def _weight_rule(rule: Any) -> Any:
    if not isinstance(rule, Mapping) or "bits" not in rule:
        return rule
    kept = {name: value for name, value in rule.items() if name != "bits"}
    return {"encoding": f"int{rule['bits']}", "activations": ["float", "int8"]} | kept
