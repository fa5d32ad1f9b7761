"""Finding the text model inside a multimodal checkpoint."""

from dataclasses import dataclass

from qmoe._runtime.aliases import Json

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True, kw_only=True)
class Wrapper:
    """How a multimodal model holds a text model, whose config is its ``text_config``.

    Attributes:
        prefixes: how the text model's own names begin -> how they may begin in the wrapper.
            The first that fits a name counts.
        skipped: how the names of the other tensors begin.
        tied: the default of the outer ``tie_word_embeddings``. The inner one has no effect.
    """

    model_type: str
    prefixes: dict[str, tuple[str, ...]]
    skipped: tuple[str, ...]
    tied: bool

    def text_config(self, json: Json, model_types: tuple[str, ...]) -> Json:
        """The config.json that the text model would have alone, as the first of these types."""
        if not isinstance(text := json.get("text_config"), dict):
            raise ValueError(f"text_config is {text!r}, not the config of a text model")
        if (found := text.get("model_type", model_types[0])) not in model_types:
            raise ValueError(
                f"text_config has model_type {found!r}; expected {' or '.join(model_types)}"
            )
        tokens = {key: json[key] for key in _TOKEN_KEYS if json.get(key) is not None}
        tied = json.get("tie_word_embeddings", self.tied)
        return text | tokens | {"model_type": model_types[0], "tie_word_embeddings": tied}

    def outer_names(self, name: str) -> list[str]:
        """The names that a module or tensor of the text model may have in the wrapper."""
        for own, outer in self.prefixes.items():
            if name.startswith(own):
                return [prefix + name.removeprefix(own) for prefix in outer]
        return [name]

    def aliases(self, name: str) -> list[str]:
        """A name in the wrapper, then its other spellings there and the text model's own."""
        for own, outer in self.prefixes.items():
            if prefix := max(filter(name.startswith, outer), key=len, default=None):
                inner = own + name.removeprefix(prefix)
                return list(dict.fromkeys([name, *self.outer_names(inner), inner]))
        return [name]
