"""RoPE's settings in a model's config, as transformers 4 and 5 spell them."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import MISSING, asdict, fields
from typing import Any

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import check_settings_are
from qmoe.layers._rope import LinearScaling, Llama3Scaling, RopeScaling, YaRN

_ROPE_TYPES: dict[str, type[RopeScaling]] = {
    "yarn": YaRN,
    "linear": LinearScaling,
    "llama3": Llama3Scaling,
}
_TRAINED = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"

# Options that qmoe lacks, with the values at which they do nothing.
_NEUTRAL = {
    "partial_rotary_factor": 1,
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "apply_yarn_scaling": True,
    "llama_4_scaling_beta": 0,
}
_KNOWN = {
    *("rope_type", "type", "rope_theta", *_NEUTRAL),
    *(field.name for kind in _ROPE_TYPES.values() for field in fields(kind)),
    *("finetuned", "max_position_embeddings"),  # mere notes
    *("mrope_section", "mrope_interleaved"),  # text has the same position on every axis
}


def read_rope(config: Mapping[str, Any], kinds: Collection[str] = _ROPE_TYPES) -> Json:
    """``rope_theta``, and ``yarn`` or ``rope_scaling``, as far as a model's config gives them.

    ``rope_scaling`` outranks ``rope_parameters``, but does not erase the theta in it.
    """
    check_settings_are(config, partial_rotary_factor=1)
    added, saved = _options(config, "rope_scaling"), _options(config, "rope_parameters")
    found: Json = {"rope_theta": _theta(config, added, saved)}
    scaling = _scaling(config, added or saved, kinds)
    if added and _kind(saved) != "default" and _scaling(config, saved, _ROPE_TYPES) != scaling:
        _warn("rope_parameters has another scaling than rope_scaling, which outranks it")
    found["yarn" if isinstance(scaling, YaRN) else "rope_scaling"] = scaling
    return {name: value for name, value in found.items() if value is not None}


def split_rotary_factor(config: Json) -> tuple[Any, Json]:
    """The share of a head that RoPE rotates, or None, and the rest of the config for `read_rope`.

    The places outrank each other as they do for ``rope_theta``.
    """
    rest, given = dict(config), []
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(options := rest.get(key), Mapping) and _PARTIAL in options:
            given.append(options[_PARTIAL])
            # The type keeps options that held nothing else from looking absent.
            rest[key] = {k: v for k, v in options.items() if k != _PARTIAL} or {"type": "default"}
    if _PARTIAL in rest:
        given.append(rest.pop(_PARTIAL))
    if given and given[0] is None:
        raise ValueError(f"{_PARTIAL} is null; give it a value")
    return next(iter(given), None), rest


def write_rope(
    config: Json, theta: float, scaling: RopeScaling | None, rotary_factor: float | None = None
) -> None:
    """Replace all that `config` says about RoPE."""
    rope: Json = {"rope_type": "default", "rope_theta": theta}
    config.pop(_PARTIAL, None)
    if rotary_factor is not None:
        config[_PARTIAL] = rope[_PARTIAL] = rotary_factor
    config.pop("rope_scaling", None)
    if scaling:
        if not isinstance(scaling, tuple(_ROPE_TYPES.values())):
            raise ValueError(
                f"rope_scaling: this config cannot hold a {type(scaling).__name__}; "
                "save the model with qmoe.save_weights"
            )
        [rope["rope_type"]] = (k for k, kind in _ROPE_TYPES.items() if isinstance(scaling, kind))
        for name, value in asdict(scaling).items():
            if value is not None and (value or not name.startswith("mscale")):
                rope[name] = value
        config["rope_scaling"] = rope  # transformers 4 reads this, and the outer rope_theta
    if _TRAINED in config and _TRAINED in rope:
        config[_TRAINED] = rope[_TRAINED]
    config |= {"rope_parameters": rope, "rope_theta": theta}


def _warn(message: str) -> None:
    warnings.warn(f"config: {message}", stacklevel=1)  # so once, however often it is read


def _options(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    options = config.get(key) or {}
    if not isinstance(options, Mapping):
        raise ValueError(f"{key} is {options!r}, not an object of options")
    check_settings_are(options, **_NEUTRAL)
    return options


def _theta(config: Mapping[str, Any], added: Mapping[str, Any], saved: Mapping[str, Any]) -> Any:
    places = {"in rope_scaling": added, "in rope_parameters": saved, "at the top": config}
    given = {
        at: its["rope_theta"] for at, its in places.items() if its.get("rope_theta") is not None
    }
    for theta in given.values():
        if isinstance(theta, bool) or not isinstance(theta, int | float):
            raise ValueError(f"rope_theta is {theta!r}, not a number")
    if len(set(given.values())) > 1:
        conflict = "rope_theta is " + " and ".join(f"{theta} {at}" for at, theta in given.items())
        if added and "in rope_scaling" not in given:  # transformers would switch to the outer one
            raise ValueError(f"{conflict}; keep the one that the model was trained with")
        _warn(f"{conflict}; the first is used, as in transformers 5")
    return next(iter(given.values()), None)


def _kind(options: Mapping[str, Any]) -> Any:
    kind, legacy = options.get("rope_type"), options.get("type")
    if kind and legacy and kind != legacy:
        raise ValueError(f"rope_type is {kind!r}, but the type beside it is {legacy!r}")
    if not (kind or legacy) and options.get("factor") not in (None, 1):
        raise ValueError(f"RoPE's factor is {options['factor']!r}, but it has no rope_type")
    return kind or legacy or "default"


def _scaling(
    config: Mapping[str, Any], options: Mapping[str, Any], kinds: Collection[str]
) -> RopeScaling | None:
    if (kind := _kind(options)) not in (known := ["default", *kinds]):
        raise ValueError(f"expected a rope_type of {' or '.join(map(repr, known))}, got {kind!r}")
    given = {name: value for name, value in options.items() if value is not None}
    if unknown := sorted(given.keys() - _KNOWN):
        raise ValueError(
            f"RoPE's options hold {' and '.join(unknown)}, which qmoe does not support"
        )
    if kind == "default":
        return None
    if "truncate" in options:
        given.setdefault("truncate", False)  # as null is to transformers
    if trained := config.get("max_position_embeddings"):
        given.setdefault(_TRAINED, trained)
    if trained := config.get(_TRAINED):  # it wins in transformers
        given[_TRAINED] = trained
    own = fields(_ROPE_TYPES[kind])
    if missing := [f.name for f in own if f.default is MISSING and f.name not in given]:
        raise ValueError(f"{_ROPE_TYPES[kind].__name__} needs {' and '.join(missing)}")
    return _ROPE_TYPES[kind](**{f.name: given[f.name] for f in own if f.name in given})
