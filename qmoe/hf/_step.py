"""A transformers model's one-token step, in the form that capture records.

Its cache grows with each token, so no recording could hold it. So each layer's cache update and
attention stay transformers' own Python, which a replay calls again. All that lies between two of
them is replayed. The model is traced with placeholders for the cache, the masks and the cached keys
and values, and a model that does anything else with one of these is not recorded.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.masking_utils import create_masks_for_generate
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from qmoe.capture import CONSTANTS, called_again

_Result = TypeVar("_Result")

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_WINDOW_MASKS = {
    "sliding_window": "create_sliding_window_causal_mask",
    "attention_chunk_size": "create_chunked_causal_mask",
}
_ONE_INTERCEPTION = threading.RLock()

_current: ContextVar[Step] = ContextVar("qmoe_hf_step")
_traced: ContextVar[Step | None] = ContextVar("qmoe_hf_traced", default=None)
_bindings: WeakKeyDictionary[object, object] = WeakKeyDictionary()


class Step:
    """One call of `model` with the `inputs` that `generate` prepared. It is a `Stepping`."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        self._model, self._inputs, self._cache = model, inputs, inputs["cache"]

    def arguments(self) -> dict[str, Any]:
        """Those of `run`: all that stay the same in shape from token to token."""
        rest = {k: v for k, v in self._inputs.items() if k not in ("cache", "attention_mask")}
        return {"input_ids": None} | rest

    def run(self, **arguments: Any) -> Any:
        """The model's output, or in a trace only its logits."""
        if _traced.get() is not self:
            return self._model(**self._inputs)
        masks = {kind: _Mask(kind) for kind in self._masks}
        cache = _Cache(self._cache.is_sliding)
        output = self._model(**arguments, cache=cache, attention_mask=masks.get(None, masks))
        if extra := output.keys() - {"logits", "cache"}:
            _unfit(f"it also returns {', '.join(sorted(extra))}")
        if cache.unused:
            _unfit("its attention is not one of transformers' attention functions")
        return output.logits

    def why_not(self, batch: int) -> str | None:
        model, kinds = self._model, set(map(type, self._cache.layers))
        if other := kinds - {DynamicLayer, DynamicSlidingWindowLayer}:
            return f"its cache has a {other.pop().__name__}"
        if self._cache.offloading or not self._cache.get_seq_length():
            return "its cache is empty or offloaded"
        if self._inputs.get("input_ids") is None:
            return "the step has no input_ids"
        if "is_causal" in self._inputs or not _takes_common_masks(model):
            return "the model makes its own masks"
        if model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model):
            return "the model has a forward hook, or its forward was replaced"
        return "autocast is on" if torch.is_autocast_enabled("cpu") else None

    def why_not_ours(self) -> None:
        return None

    def atomically(self, run: Callable[[], _Result]) -> _Result:
        # Keeping a full layer's old keys would double the cache, so it is cropped instead.
        layers = [layer for layer in self._cache.layers if type(layer) is DynamicLayer]
        lengths = [layer.get_seq_length() for layer in layers]
        windows = [each for each in self._cache.layers if type(each) is DynamicSlidingWindowLayer]
        contents = [dict(vars(layer)) for layer in windows]
        token = _current.set(self)
        try:
            return run()
        except BaseException:
            for layer, length in zip(layers, lengths, strict=True):
                layer.crop(length - layer.get_seq_length())
            for layer, content in zip(windows, contents, strict=True):
                vars(layer).update(content)
            raise
        finally:
            _current.reset(token)

    def prepare(self, device: torch.device) -> Hashable:
        inputs = self._inputs
        masks = create_masks_for_generate(
            config=self._model.config,
            inputs_embeds=torch.empty(*inputs["input_ids"].shape, 0, dtype=self._model.dtype),
            attention_mask=inputs.get("attention_mask"),
            cache=self._cache,
            position_ids=inputs.get("position_ids"),
        )
        self._masks = masks if isinstance(masks, dict) else {None: masks}
        return *self._cache.is_sliding, *ALL_ATTENTION_FUNCTIONS.values()

    def tensors(self) -> dict[Hashable, Tensor]:
        return {}

    def trace(self, run: Callable[[], _Result]) -> tuple[_Result, str | None]:
        token = _traced.set(self)
        try:
            with _attention_intercepted():
                return self.atomically(run), None
        except _UnfitError as error:
            why = str(error)
        finally:
            _traced.reset(token)
        return self._model(**self._inputs), why

    def binding(self, recording: object) -> Any:
        return _bindings.get(recording)

    def bind(self, recording: object, binding: object) -> None:
        _bindings[recording] = binding

    def advance(self) -> None:
        """The cache has counted the token by itself."""


def _takes_common_masks(model: Any) -> bool:
    """Whether `create_masks_for_generate` gives the masks that the model would make."""
    # transformers' own sign that masks may be made outside the model.
    if not model._can_compile_fullgraph or hasattr(model, "create_masks_for_generate"):
        return False
    config = model.config.get_text_config()
    if getattr(config, "use_bidirectional_attention", None) is True:  # Gemma 3's overlay
        return False
    if hasattr(config, "layer_types"):
        return _LAYER_TYPES.issuperset(config.layer_types or [None])
    # It obeys a window in the config, even one that the model's own code ignores.
    return all(
        getattr(config, window, None) is None
        or hasattr(inspect.getmodule(type(model.get_decoder())), create)
        for window, create in _WINDOW_MASKS.items()
    )


class _UnfitError(Exception):
    """The model does something with a placeholder, so the trace cannot go on."""


def _unfit(why: str) -> NoReturn:
    raise _UnfitError(why)


class _Mask(Tensor):
    """The placeholder for the mask of one kind of layer. Only its rank can be read."""

    kind: str | None

    def __new__(cls, kind: str | None) -> _Mask:
        with torch._C._DisableTorchDispatch():
            mask = Tensor._make_subclass(cls, torch.empty(1, 1, 1, 1, device="meta"))
        mask.kind = kind
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.shape:
            return (None,) * 4
        _unfit("it uses the attention mask outside transformers' attention functions")


class _Cached:
    """The placeholder for all of a layer's keys, or all of its values."""

    def __init__(self, cache: _Cache, layer: int, new: Tensor) -> None:
        self.cache, self.layer, self.new = cache, layer, new

    def __getattr__(self, name: str) -> NoReturn:
        _unfit("it uses the cached keys or values outside transformers' attention functions")

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        _unfit("it uses the cached keys or values outside transformers' attention functions")


class _Cache:
    """The placeholder for the cache.

    Attributes:
        unused: the keys and values from `update` that no attention has taken yet.
    """

    def __init__(self, is_sliding: list[bool]) -> None:
        self.is_sliding = is_sliding
        self.unused: list[tuple[_Cached, _Cached]] = []

    def update(self, keys: Tensor, values: Tensor, layer: int, **_: Any) -> tuple[_Cached, _Cached]:
        self.unused.append((_Cached(self, layer, keys), _Cached(self, layer, values)))
        return self.unused[-1]

    def __getattr__(self, name: str) -> NoReturn:
        _unfit(f"it reads the cache's {name}")


@contextlib.contextmanager
def _attention_intercepted() -> Iterator[None]:
    """Registering a function would not do, since eager attention is each model's own."""
    find = type(ALL_ATTENTION_FUNCTIONS).get_interface

    def get_interface(*args: Any, **kwargs: Any) -> Any:
        attention = find(ALL_ATTENTION_FUNCTIONS, *args, **kwargs)
        return functools.partial(_record, attention) if _traced.get() else attention

    with _ONE_INTERCEPTION:
        ALL_ATTENTION_FUNCTIONS.get_interface = get_interface
        try:
            yield
        finally:
            del ALL_ATTENTION_FUNCTIONS.get_interface


def _record(
    attention: Callable[..., Any],
    module: Any,
    query: Tensor,
    keys: Any,
    values: Any,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    # Another's might keep its arguments, which the next replay overwrites.
    if not str(getattr(attention, "__module__", None)).startswith(("transformers.", "qmoe.")):
        _unfit("its attention is not one of transformers' attention functions")
    cached = isinstance(keys, _Cached) and (keys, values) in keys.cache.unused
    if not (cached and isinstance(attention_mask, _Mask)):
        _unfit("an attention does not take the model's mask and its layer's cache as they are")
    keys.cache.unused.remove((keys, values))
    tensors = {name: value for name, value in options.items() if isinstance(value, Tensor)}
    constants = {name: value for name, value in options.items() if isinstance(value, CONSTANTS)}
    if others := options.keys() - tensors.keys() - constants.keys():
        _unfit(f"its attention takes {', '.join(sorted(others))}")
    layer, kind, names = keys.layer, attention_mask.kind, list(tensors)

    def attend(query: Tensor, key: Tensor, value: Tensor, *rest: Tensor) -> Tensor:
        step = _current.get()
        cached = step._cache.update(key, value, layer)
        given = dict(zip(names, rest, strict=True))
        if (mask := step._masks[kind]) is not None and mask.is_floating_point():
            mask = mask.to(query.dtype)  # `model.dtype` is only that of its first float parameter
        return attention(module, query, *cached, mask, **constants, **given)[0]

    return called_again(attend, query, keys.new, values.new, *tensors.values()), None
