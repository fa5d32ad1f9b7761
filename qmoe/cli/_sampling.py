"""How to choose tokens: what the flags say, over what a checkpoint asks for."""

from argparse import Namespace

from qmoe._runtime.aliases import Json
from qmoe.cli._console import note
from qmoe.models import RepetitionPenalty, Sampler

_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_PENALTY = "repetition_penalty"
# Keys of a generation config that change the choice and are not applied, with their idle values.
_NOT_APPLIED: Json = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
}


class Default(float):
    """A flag's value that the user did not give."""


def sampling_from_flags(args: Namespace) -> Json:
    """The sampling arguments of `qmoe.generate` that were given, checked."""
    given = {name: getattr(args, name) for name in (*_FILTERS, _PENALTY)}
    return _checked({k: v for k, v in given.items() if not isinstance(v, Default | None)})


def sampling_from_config(config: Json, flags: Json) -> Json:
    """Those that a generation config asks for, but for the ones that `flags` replace."""
    # As in transformers, the filters count only with do_sample.
    samples = config.get("do_sample") and flags.get("temperature") != 0
    asked = {"temperature": 1.0} if samples else {}
    for name in (*_FILTERS, _PENALTY) if samples else (_PENALTY,):
        if (value := config.get(name)) is not None and name not in flags:
            if type(value) not in (int, float):
                raise ValueError(f"generation_config.json: {name} is {value!r}, not a number")
            asked[name] = value
    try:
        asked = _checked({name: value for name, value in asked.items() if name not in flags})
    except ValueError as error:
        raise ValueError(f"generation_config.json: {error}") from None
    if ignored := [
        key for key, idle in _NOT_APPLIED.items() if config.get(key) not in (None, idle)
    ]:
        note(
            f"warning: generation_config.json sets {', '.join(ignored)}, which qmoe does not apply"
        )
    return asked


def _checked(options: Json) -> Json:
    if options.get("top_k") in (0, -1):  # transformers' and vLLM's ways to turn it off
        options["top_k"] = None
    Sampler(**{name: options.get(name) for name in _FILTERS})
    RepetitionPenalty(options.get(_PENALTY, 1))
    return options
