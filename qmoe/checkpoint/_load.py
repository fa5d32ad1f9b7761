"""Loading a checkpoint into the decoder."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import nn

from qmoe._runtime.aliases import Json, PathLike, Progress
from qmoe._runtime.checks import FLOATS, check_callback, check_choice, check_dtype
from qmoe._runtime.devices import usable_device
from qmoe._runtime.memory import Device, Keep, lasting_copy
from qmoe.checkpoint._amendments import amended_config
from qmoe.checkpoint._checkpoint import Checkpoint, find_model, read_config, read_side_files
from qmoe.checkpoint._importer import Importer
from qmoe.checkpoint._merging import merging
from qmoe.checkpoint._schemes import with_activations
from qmoe.checkpoint._source import CONFIG
from qmoe.checkpoint._stacks import locate
from qmoe.checkpoint._stop_tokens import read_stop_tokens
from qmoe.distributed import ExpertParallel, describe
from qmoe.formats import Scheme
from qmoe.layers import Experts, Linear, RMSNorm, budget_for, offload_experts
from qmoe.models import Decoder, DecoderConfig, family_of, layout, part_of
from qmoe.quantization import (
    REQUESTED,
    Calibration,
    Overrides,
    Plan,
    as_calibration,
    carry_out,
    carry_out_fit,
    check_roundable,
    convertible,
    fit_decoder,
    make_plan,
    mark_smoothing,
    parse_overrides,
    restricted,
    stored_smoothing,
)
from qmoe.text import Text

LARGEST_HEAD = 1024  # rotary tables and the indexer's rotation are built before any check of sizes


def load(
    name_or_folder: PathLike,
    scheme: str | Scheme | None = None,
    *,
    revision: str | None = None,
    overrides: Overrides | None = None,
    calibration: Calibration | Text | None = None,
    merge_lora: PathLike | None = None,
    activations: str | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    mmap: bool = False,
    experts_device: Device = None,
    parallel: ExpertParallel | None = None,
    progress: Progress | None = None,
) -> Decoder:
    """Load a checkpoint from a folder or from huggingface.co. Quantized weights stay packed.

    Every tensor in the files is used and every parameter is filled, or this raises and names one.
    Prediction layers are left out, and a multimodal checkpoint loads as its text model.

    Args:
        revision: a branch, tag or commit of a model on huggingface.co; its main one by default.
        scheme, overrides, calibration: quantize a float checkpoint on the way in, as `quantize`
            would. Only a tensor is in float at a time, or with calibration a layer.
        merge_lora: adapters, as `load_lora` takes them, to merge into each layer as it is read,
            before it is quantized. Weights that are packed already take them without data.
        activations: "int8" runs a weight-only or static file on the faster kernels, which round
            activations as they arrive. "fp8" rounds those of FP8 weights to FP8, for a GPU's 8-bit
            products. "float" rounds none. By default it runs as it was written, but FP8 weights
            that another library wrote get float activations.
        dtype: of the activations: fp32 by default, or what the model had when `save` wrote it.
            Float matrices keep the dtype they are stored in.
        device: such as "cuda". Each layer goes there once it has been read and quantized, so the
            host never holds the model; but calibration and merging keep it there until the end.
        mmap: map the weights of a folder that was saved with ``target="mmap"``, in place of reading
            them. Processes share those pages, and an expert stays on disk until it is used.
        experts_device: "cpu" keeps the routed experts there, and "auto" only those that do not fit
            on `device`; see `offload_experts`.
        parallel: read only this rank's share of the experts. All ranks must call it together.
        progress: called with the bytes read so far and their total, or with steps of calibration.
    """
    if parallel is not None and not isinstance(parallel, ExpertParallel):
        raise TypeError(f"parallel: expected an ExpertParallel, got {type(parallel).__name__}")
    # What fails on one rank must reach the others, who would wait for it.
    with contextlib.ExitStack() as stack:
        with _on_all_ranks(parallel) as facts:
            device, calibrating = usable_device(device), calibration is not None
            plan = planner(scheme, overrides, calibrating)
            budget = None if experts_device is None else budget_for(experts_device)
            if not isinstance(name_or_folder, str | os.PathLike):
                raise TypeError(f"name_or_folder: expected a str or a path, got {name_or_folder!r}")
            check_callback("progress", progress)
            check_choice("mmap", mmap, (False, True))
            if dtype is not None:
                check_dtype("dtype", dtype, FLOATS)
            if calibrating and parallel:
                raise ValueError("calibration: runs in one process; save that model, and load it")
            if merge_lora is not None and parallel:
                raise ValueError("merge_lora: runs in one process; save that model, and load it")
            by_layer = calibrating or merge_lora is not None
            options = activations, dtype, None if calibrating else progress, by_layer
            share = parallel.share if parallel else range
            folder = find_model(name_or_folder, revision, mmap)
            opened = stack.enter_context(open_decoder(folder, plan, *options, share, mmap))
            model = opened.model
            warn_if_wrapped(read_config(folder))
            if merge_lora is not None:
                fill = merging(opened.fill, model, opened.schemes, merge_lora)
                opened = opened._replace(fill=fill)
            if parallel:
                facts |= vars(model.config) | opened.describe_experts()
                facts |= {"activations": activations, "stop_tokens": model.stop_tokens}
        with _on_all_ranks(parallel) as facts:
            if calibration is not None:
                fill_calibrated(opened, as_calibration(calibration), progress)
            elif by_layer:
                fill_by_layer(opened)
            elif budget is not None and not (parallel or mmap):
                _fill_divided(opened, device, budget)
            else:
                opened.fill(None, device if budget is None else None)
            facts |= describe(model, with_experts=False) if parallel else {}
    if parallel:
        parallel._wrap(model, lambda layer: (model.config.num_experts, layer))
    if budget is not None:
        offload_experts(model, device, budget=budget)
    return model.requires_grad_(False).eval().to(device)


def warn_if_wrapped(json: Json) -> None:
    family = family_of(json.get("model_type"))
    if wrapper := family.wrapper_of(json):
        warnings.warn(
            f"{wrapper.model_type}: is multimodal; qmoe loads and saves only its text model, "
            f"as {family.model_type}",
            stacklevel=3,
        )


def _on_all_ranks(parallel: ExpertParallel | None) -> AbstractContextManager[dict[str, object]]:
    return parallel._ranks.agreeing() if parallel else contextlib.nullcontext({})


def planner(
    name: str | Scheme | None, patterns: Overrides | None, calibrating: bool
) -> Callable[[Decoder], Plan]:
    scheme, overrides = None if name is None else Scheme.parse(name), parse_overrides(patterns)
    if scheme or overrides:
        return lambda model: make_plan(model, scheme, (), overrides)
    if calibrating:
        raise ValueError("calibration: expected together with a scheme to quantize to")
    return lambda model: Plan({}, {})


class OpenDecoder(NamedTuple):
    """A decoder on the meta device, and a checkpoint whose headers fit it.

    Attributes:
        schemes: those that its float layers should get.
        fill: reads one part, by the prefix that `part_of` gives, or all of them for None.
            A device may follow, and then a test that narrows it by the names of modules.
    """

    model: Decoder
    schemes: dict[str, Scheme]
    fill: Callable[..., None]
    describe_experts: Callable[[], dict[str, str]]


@contextlib.contextmanager
def open_decoder(
    source: PathLike,
    plan: Callable[[Decoder], Plan] = lambda model: Plan({}, {}),
    activations: str | None = None,
    dtype: torch.dtype | None = None,
    progress: Progress | None = None,
    keep_floats: bool = False,
    share: Callable[[int], range] = range,
    mmap: bool = False,
) -> Iterator[OpenDecoder]:
    """Check a checkpoint's headers against an empty decoder. The options are `Importer`'s."""
    folder = find_model(source)
    json = read_config(folder)
    family, dtype = family_of(json.get("model_type")), dtype or saved_dtype(json)
    config = family.read_config(json)
    side_files = read_side_files(folder)
    stop_tokens = read_stop_tokens(side_files)

    with Checkpoint(folder, progress=progress, mapped=mmap) as files:
        if read_config(folder) != json:  # these weights are from a later save
            raise ValueError(f"{folder}: was changed while it was being read")
        _skip_spare(config, files)
        model = _empty_decoder(config, files)
        if (config := amended_config(model, files, files.disk_names)) != model.config:
            model = _empty_decoder(config, files)
        model._side_files, model.stop_tokens = side_files, stop_tokens
        mark_smoothing(model, stored_smoothing(json.get("qmoe")))
        schemes, reasons = plan(model)
        wanted = {name: None for name, why in reasons.items() if why == REQUESTED} | schemes
        if config.tie_embeddings and not locate(files, files.disk_names("embed_tokens")):
            # Of two tied tensors, the file has kept the head.
            model.lm_head = Linear(config.hidden_size, config.vocab_size, False, "meta")
            model.lm_head.weight = model.embed_tokens.get_parameter("weight")
            wanted |= {"lm_head": wanted["embed_tokens"]} if "embed_tokens" in wanted else {}
        importer = Importer(model, files, files.disk_names, wanted, activations, keep_floats, share)

        def fill(
            prefix: str | None, device: Device = None, only: Callable[[str], bool] = lambda _: True
        ) -> None:
            importer.run(
                lambda name: prefix in (None, part_of(name)) and only(name.rpartition(".")[0]),
                device,
            )
            if config.tie_embeddings and not prefix:
                model.lm_head = None
            for layer in model.modules():
                if isinstance(layer, RMSNorm | nn.LayerNorm) and not layer.weight.is_meta:
                    layer.to(dtype)  # the norms' dtype is the model's

        schemes = {name: with_activations(s, activations) for name, s in schemes.items()}
        yield OpenDecoder(model, schemes, fill, importer.describe_experts)


def _floats_of(opened: OpenDecoder, prefix: str) -> Plan:
    """For what is still in float, in one part."""
    model, schemes, *_ = opened
    own = restricted(schemes, lambda name: part_of(name) == prefix)
    return Plan(restricted(own, lambda name: convertible(model.get_submodule(name))), {})


def _fill_divided(opened: OpenDecoder, device: torch.device, budget: float | str) -> None:
    """The experts come last, a layer at a time, so the host keeps only those that find no room."""
    model = opened.model
    experts = [name for name, layer in model.named_modules() if isinstance(layer, Experts)]
    if not experts:
        raise ValueError("experts_device: this model has no routed experts")
    opened.fill(None, device, lambda name: name not in experts)
    for name in experts:
        opened.fill(None, None, name.__eq__)
        offload_experts(model.get_submodule(name), device, budget=budget)


def fill_by_layer(opened: OpenDecoder) -> None:
    check_roundable(opened.schemes)
    for prefix in ("", *(f"layers.{i}." for i in range(len(opened.model.layers)))):
        opened.fill(prefix)
        carry_out(opened.model, _floats_of(opened, prefix))


def fill_calibrated(
    opened: OpenDecoder, options: Calibration, progress: Progress | None, keep: Keep = lasting_copy
) -> None:
    model, schemes, fill, _ = opened
    check_roundable(schemes)
    for prefix, fit in fit_decoder(model, schemes, options, progress, fill, keep):
        carry_out_fit(model, _floats_of(opened, prefix), fit)
        fit.ready.clear()  # its keys are the float weights
    fit.report._check_some_calibrated()
    if fit.report.starved:
        warnings.warn(fit.report._shortfall(), stacklevel=3)
    model.calibration = fit.report


def _skip_spare(config: DecoderConfig, files: Checkpoint) -> None:
    """Also the indexers of layers that share one: a model may be set to do so after training."""
    idle = (f"layers.{i}.self_attn.indexer." for i in config.shared_indexer_layers)
    indexers = tuple(prefix for name in idle for prefix in files.disk_names(name))
    for name in [n for n in files.unused if n in files.spare or n.startswith(indexers)]:
        files.skip(name)


def _empty_decoder(config: DecoderConfig, files: Checkpoint) -> Decoder:
    """On the meta device, once the sizes that cost something even there are borne out."""

    def on_disk(name: str) -> str:
        names = files.disk_names(name)
        return next((name for name in names if name in files), names[0])

    for i, layer in enumerate(layout(config)):
        norm = "input_layernorm" if layer.mixer else "post_attention_layernorm"
        files.shape(on_disk(f"layers.{i}.{norm}.weight"))
    files.claim(on_disk("norm.weight"), [config.hidden_size])
    for mixer in (layer.mixer for layer in layout(config) if layer.mixer):
        sizes = {name: n for name, n in vars(mixer).items() if name.endswith("head_dim")}
        for name, given in sizes.items():
            size = config.hidden_size // max(config.num_heads, 1) if given is None else given
            if size > LARGEST_HEAD:
                raise ValueError(f"{CONFIG}: {name} is {size}, over {LARGEST_HEAD}")
    try:
        with torch.device("meta"):
            return Decoder(config)
    except (ValueError, RuntimeError) as error:  # torch's is for a size that overflows
        raise ValueError(f"{CONFIG}: {error}") from error


def saved_dtype(config: Json) -> torch.dtype:
    name = config.get("qmoe", {}).get("activation_dtype", "float32")
    for dtype in FLOATS:
        if str(dtype) == f"torch.{name}":
            return dtype
    raise ValueError(f"{CONFIG}: activation_dtype is {name!r}, not float32, bfloat16 or float16")
