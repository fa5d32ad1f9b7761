"""Reading tokens into a transformers model a few at a time, and going back, as a chat must."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

# Some families' recurrent layers start afresh when they get several tokens, and raise nothing.
# These are tested not to.
_RESUMING = ("deepseek_v4", "glm5_next", "glm5_next_text", "qwen4_exp", "qwen4_exp_text")


class Saved(NamedTuple):
    """A copy of a `Continuation`'s contents."""

    lengths: list[int]
    ids: Tensor
    cache: Any


class Continuation:
    """Sequences of one length in transformers' cache, with the methods of a `KVCache` to go back.

    It steps as `generate` does, so its steps are replayed where those would be, but it chooses no
    tokens. The model's generation config is replaced by a blank one.

    Attributes:
        resumes: whether a cache that holds tokens may be given several more at once.
        recurrent: whether it resumes, but only from its end or from a snapshot.
    """

    def __init__(self, model: Any, batch_size: int = 1) -> None:
        model.generation_config = GenerationConfig()
        kinds = set(map(type, DynamicCache(config=model.config).layers))
        plain = model._supports_default_dynamic_cache()
        plain = plain and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        self.resumes = plain or model.config.model_type in _RESUMING
        self.recurrent = self.resumes and not (plain and kinds <= {DynamicLayer})
        self._model = model
        self._empty = torch.empty(batch_size, 0, dtype=torch.long, device=model.device)
        self._set(self._empty, None)

    @property
    def lengths(self) -> list[int]:
        """The tokens that another prompt could build on."""
        return [self._ids.shape[1] if self.resumes else 0] * len(self._ids)

    def truncate(self, length: int) -> None:
        if not length:
            self._set(self._empty, None)
        elif (surplus := self._ids.shape[1] - length) > 0:
            ids, cache = self._take()
            cache.crop(-surplus)
            self._set(ids[:, :length], cache)

    def snapshot(self) -> Saved:
        return Saved(self.lengths, self._ids, copy.deepcopy(self._cache))

    def restore(self, saved: Saved) -> None:
        self._set(saved.ids, copy.deepcopy(saved.cache))

    @torch.inference_mode()
    def read(self, tokens: Tensor) -> Tensor:
        """``[B, S]`` -> the logits ``[B, V]`` after them. If it fails, the cache is left empty."""
        model, inputs = self._model, self._inputs
        ids, cache = self._take()
        ids = torch.cat([ids, tokens.to(ids.device)], dim=1)
        if inputs is None or tokens.shape[1] > 1:
            config, inputs = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=1,
                use_cache=True,
                custom_generate=_as_prepared,
                **({} if cache is None else {"cache": cache}),
            )
            replays = model._valid_auto_compile_criteria(inputs, config)
            self._step = model.get_compiled_call(config.compile_config) if replays else model
            outputs = model._prefill(ids, config, inputs)
        else:
            given = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **inputs)
            outputs = self._step(**given, return_dict=True)
        inputs = model._update_model_kwargs_for_generation(outputs, inputs)
        if inputs.get("cache") is None:
            raise ValueError(f"{model.config.model_type}: keeps no cache that qmoe can continue")
        self._set(ids, inputs["cache"], inputs)
        return outputs.logits[:, -1]

    def _set(self, ids: Tensor, cache: Any, inputs: Any = None) -> None:
        """`inputs` are `generate`'s, for a step of one token."""
        self._inputs, self._cache, self._ids = inputs, cache, ids

    def _take(self) -> tuple[Tensor, Any]:
        """Hand the contents over, since an interrupt would leave the layers at unequal lengths."""
        contents = self._ids, self._cache
        self._set(self._empty, None)
        return contents


def _as_prepared(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> tuple[Any, dict[str, Any]]:
    """A decoding method for `generate`, which only returns what it is given."""
    return generation_config, inputs
