"""The ops as torch sees them, and the eager calls that skip its dispatcher."""

import contextlib
from unittest import mock

import pytest
import torch
from support.helpers import assert_near, needs_kernels, random_weight, strided
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import qmoe
from qmoe import functional
from qmoe.functional import _op, _schema
from qmoe.functional._fp8 import round_apart
from qmoe.functional._input_map import map_input
from qmoe.kernels import InputMap, Tape
from qmoe.kernels.cpu._call import Call


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def calls():
    """For each op: a function that calls it once, its arguments, and its options."""
    f, x, ids = functional, leaf(6, 40), torch.randint(3, (6, 2))
    stack, ends = random_weight((3, 16, 40), "w4a16-asym"), torch.tensor([1, 1, 6])
    qkv = [torch.randn(2, 3, heads, 8) for heads in (4, 2, 2)]
    caches = *(torch.zeros(2, 2, 5, 8) for _ in range(2)), torch.tensor([[1], [0]])
    pages, table = torch.randn(4, 2, 8), torch.tensor([[2, 0], [1, 3]])
    lengths, chosen = torch.tensor([4, 3]), torch.tensor([1, 0, -1]).repeat(2, 3, 1)
    paged, clamp = {"key_lengths": lengths, "block_table": table}, {"clamp": f.SwiGLUClamp(1.0)}
    biases = {"gate_up_bias": leaf(3, 16), "down_bias": leaf(3, 40)}
    grouped = {
        "bias": leaf(4),
        "scoring": "sigmoid",
        "correction_bias": torch.randn(4),
        "num_groups": 2,
    }
    input_map = InputMap(torch.randperm(40)[None].int(), torch.rand(1, 1), torch.rand(1, 1))
    blocks = torch.full((3, 4), -1).int(), table[0], lengths * 0, lengths
    fp8 = random_weight((16, 40), "fp8a8")
    conv = leaf(2, 3, 5), leaf(5, 1, 4), leaf(5)
    delta = (
        *(leaf(2, 3, *shape) for shape in [(2, 8), (2, 8), (4, 5), (4,), (4,)]),
        leaf(4),
        leaf(4),
    )

    def slots(*shape):
        return f.StateSlots(torch.randn(3, 2, *shape), table[0], lengths, lengths - 2)

    return {
        "linear": (f.linear, (x, random_weight((16, 40), "mxfp4"), leaf(16)), {}),
        "grouped_linear": (f.grouped_linear, (x, stack, ends, leaf(3, 16)), {"activation": "silu"}),
        "experts": (f.experts, (x, ids, leaf(6, 2), stack, leaf(3, 40, 8)), biases | clamp),
        "map_input": (map_input, (x, input_map), {}),
        "round_fp8": (lambda x: round_apart(x, fp8)[0], (x,), {}),
        "gate": (f.gate, (x, leaf(6, 1), "sigmoid"), {}),
        "causal_conv": (f.causal_conv, conv, {"activation": "silu"}),
        "stateful_causal_conv": (f.causal_conv, conv, {"state": slots(3, 5)}),
        "scan": (f.gated_delta_rule, delta, {}),
        "stateful_scan": (f.gated_delta_rule, delta, {"state": slots(4, 8, 5)}),
        "swiglu_quant": (f.swiglu_quant, (x, ends, torch.rand(3, 20)), {"bits": 4} | clamp),
        "swiglu": (f.swiglu_fused, (x,), {"gate": "even", "bits": 32} | clamp),
        "microscale": (f.microscale, (x, f.Minifloat(4, 1, 0, 6.0)), {"packed": True}),
        "sliced_linear": (f.sliced_linear, (leaf(6, 9), stack, ends, (2, 9)), {"transposed": True}),
        "grouped_outer": (f.grouped_outer, (leaf(6, 5), leaf(6, 7), ends), {}),
        "add_grouped_outer_": (
            f.add_grouped_outer_,
            (torch.ones(3, 40, 7), x, leaf(6, 7), ends),
            {},
        ),
        "unsort_and_mix": (
            f.unsort_and_mix,
            (leaf(12, 5), torch.randperm(12).view(6, 2), leaf(6, 2)),
            {},
        ),
        "lightning_indexer": (f.lightning_indexer, (qkv[0], pages, leaf(2, 3, 4), 3), paged),
        "sparse_attention": (
            f.sparse_attention,
            (leaf(2, 3, 4, 8), leaf(4, 2, 8), leaf(4, 2, 5), chosen, 0.3),
            paged | {"sinks": leaf(4)},
        ),
        "write_paged": (f.write_paged, ([pages], [leaf(2, 1, 8)], table, lengths - 1), {}),
        "reserve_blocks": (f.reserve_blocks, (*blocks, 4, 2), {}),
        "quantize_activations": (f.quantize_activations, (x,), {"per_token": False}),
        "route": (f.route, (x, leaf(4, 40), 2), grouped | {"scale": 2.5}),
        "sort_by_expert": (f.sort_by_expert, (x, ids, 3), {}),
        "pick_experts": (f.pick_experts, (x, None, f.PickRule(3, "sigmoid", 4, 2)), {}),
        "place_picks": (f.place_picks, (ids, 1, 2, 3, 4), {}),
        "spread_tokens": (f.spread_tokens, (x, torch.randperm(12).view(6, 2) - 1, 9), {}),
        "rms_norm": (f.rms_norm, (x, leaf(40)), {}),
        "add_scaled": (f.add_scaled, (x, leaf(6, 40), 0.5), {}),
        "embedding": (f.embedding, (ids, leaf(3, 40)), {}),
        "rotary_attention": (
            f.rotary_attention,
            [leaf(*t.shape) for t in qkv],
            {"window": 2, "sinks": leaf(4)},
        ),
        "paged_rotary_attention": (
            f.paged_rotary_attention,
            (*qkv, *caches, torch.tensor([0, 2])),
            {"window": 2, "rotary_dim": 4, "amplitude": 1.1},
        ),
    }


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "qmoe":
            self.seen.append((func, args))
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def counting(owner, name):
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


@pytest.fixture(autouse=True)
def _no_call_was_made():
    for op in _op._OPS.values():
        op._shortcuts.clear()


def test_every_op_is_covered():
    names = {name.removesuffix("_backward") for name in torch.ops.qmoe}
    assert names - {"name", "refuse_gradient"} == calls().keys()


@pytest.mark.parametrize("name", calls())
def test_opcheck(name):
    function, args, options = calls()[name]
    with Watching() as mode:
        function(*args, **options)
    [(overload, flat)] = mode.seen
    assert overload is getattr(torch.ops.qmoe, name).default
    assert set(torch.library.opcheck(overload, flat).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", calls())
def test_compiled_and_exported_calls_are_eager_ones(name):
    function, args, options = calls()[name]
    leaves, structure = torch.utils._pytree.tree_flatten((args, options))
    tensors = {i: t.detach() for i, t in enumerate(leaves) if isinstance(t, torch.Tensor)}

    class Model(torch.nn.Module):
        def forward(self, tensors):
            args, options = structure.unflatten([tensors.get(i, v) for i, v in enumerate(leaves)])
            results = function(*args, **options)
            return tuple(results) if isinstance(results, tuple) else results

    def results(model):
        own = tree_map_only(torch.Tensor, torch.clone, tensors)
        return model(own), own

    torch.compiler.reset()
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend="eager")
    for model in (compiled, torch.export.export(Model(), (tensors,)).module()):
        torch.testing.assert_close(results(model), results(Model()), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.clone, strided])
@pytest.mark.parametrize("name", calls())
@torch.no_grad()
def test_a_repeated_call_skips_the_dispatcher_and_gives_the_same(name, layout, backend):
    def run(seed, mode):
        torch.manual_seed(seed)
        function, *given = calls()[name]
        spread = torch.clone if name.startswith(("paged", "stateful")) else layout
        args, options = given = tree_map_only(torch.Tensor, spread, given)
        with mode as entered:
            results = function(*args, **options)
        tensors = [t for t in tree_leaves((results, given)) if isinstance(t, torch.Tensor)]
        return [(t.float(), t.dtype.itemsize, t.stride()) for t in tensors], entered

    for _ in range(2):  # the second time, any op that this one calls is met
        run(0, contextlib.nullcontext())
    actual, dispatched = run(1, counting(_schema.Schema, "flatten"))
    expected, mode = run(1, Watching())
    assert (dispatched.call_count, len(mode.seen)) == (0, 1)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [n for n in calls() if hasattr(torch.ops.qmoe, f"{n}_backward")])
def test_gradients_are_the_same_with_and_without_the_dispatcher(name):
    function, args, options = calls()[name]
    leaves = [t for t in tree_leaves((args, options)) if getattr(t, "requires_grad", False)]

    def differentiate(mode):
        with mode:
            y = next(t for t in tree_leaves(function(*args, **options)) if t.requires_grad)
        return y, torch.autograd.grad(y.square().sum(), leaves)

    expected = differentiate(Watching())
    for _ in range(2):
        torch.testing.assert_close(
            differentiate(contextlib.nullcontext()), expected, rtol=0, atol=0
        )


@pytest.mark.parametrize("name", ["add_grouped_outer_", "paged_rotary_attention", "write_paged"])
@torch.no_grad()
def test_what_is_written_in_place_gets_a_new_version(name, backend):
    function, args, options = calls()[name]
    written = args[3:5] if name == "paged_rotary_attention" else tree_leaves(args[0])
    for _ in range(2):
        before = [t._version for t in written]
        function(*args, **options)
        assert all(t._version > old for t, old in zip(written, before, strict=True))


@needs_kernels
@pytest.mark.parametrize(
    "name", ["linear", "experts", "route", "rms_norm", "paged_rotary_attention"]
)
@torch.inference_mode()
def test_a_decode_steps_ops_are_packed_once(name):
    function, args, options = calls()[name]
    with counting(Call, "run") as packed:
        results = [function(*args, **options) for _ in range(3)]
    assert packed.call_count == 1
    assert len({t.data_ptr() for t in tree_leaves(results)}) == len(tree_leaves(results))
    assert all(t.is_inference() for t in tree_leaves(results))


@pytest.fixture
def warm():
    """An input and a weight, with which `linear` has been called."""
    x, weight = torch.randn(2, 8), torch.nn.Parameter(torch.randn(8, 8), requires_grad=False)
    functional.linear(x, weight)
    return x, weight


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w + 1,
        lambda w: w.T,
        lambda w: w.bfloat16(),
        lambda w: w[:5],
        lambda w: w[:1].expand(8, 8),
        lambda w: w.share_memory_(),
        strided,
    ],
)
def test_replaced_data_is_followed(warm, change):
    x, weight = warm
    weight.data = change(weight.data)
    for _ in range(2):
        assert_near(functional.linear(x, weight), x @ weight.float().T)


def test_a_lazily_negated_tensor_is_negated(warm):
    x, weight = warm
    assert_near(functional.linear(torch._neg_view(x), weight), -x @ weight.T)


def test_one_tensor_may_serve_twice():
    x, y = torch.randn(2, 5)
    for first, second in [(x, x), (y, y), (x, y), (y, x), (y, y)]:
        assert_near(functional.add_scaled(first, second, 0.5), first + 0.5 * second)


def test_a_tensor_that_stands_for_a_number_is_read_each_time():
    x, weight = torch.randn(3, 8), torch.ones(8)
    for eps in (1.0, 2.0, 3):
        expected = torch.nn.functional.rms_norm(x, (8,), weight, eps)
        assert_near(functional.rms_norm(x, weight, torch.tensor(float(eps))), expected)
        assert_near(functional.rms_norm(x, weight, eps), expected)


def test_no_check_is_skipped_after_a_good_call(warm):
    x, weight = warm
    functional.route(x, weight, 2), functional.embedding(torch.tensor([7]), weight)
    with pytest.raises(RuntimeError, match="top_k"):
        functional.route(x, weight, 2.0)
    with pytest.raises(ValueError, match="input_ids: expected ids from 0 to 7, got 8"):
        functional.embedding(torch.tensor([8]), weight)
    with pytest.raises(ValueError, match="weight: expected dtype"):
        functional.linear(x, weight.view(torch.int32))
    with pytest.raises(ValueError, match="weight: expected on device cpu"):
        functional.linear(x, weight.to("meta"))
    with pytest.raises(RuntimeError):
        functional.linear(x.to_sparse(), weight)


@needs_kernels
def test_storage_that_was_freed_after_a_good_call_is_refused(warm):
    warm[1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage freed"):
        functional.linear(*warm)


@pytest.mark.parametrize("field", ["row_scale", "order", "input_scale"])
def test_a_tensor_that_the_scheme_lacks_is_not_ignored(field):
    weight = random_weight((4, 8), "w8a8")._replace(**{field: torch.ones(4, 1)})
    with pytest.raises(ValueError, match=f"weight {field}: expected None with w8a8"):
        functional.linear(torch.ones(8), weight)


def test_autograd_sees_a_repeated_call(warm):
    x, weight = warm
    functional.linear(x, weight.requires_grad_()).sum().backward()
    assert_near(weight.grad, x.sum(0).expand(8, 8))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        functional.linear(forward_ad.make_dual(x, x.clone()), weight.detach())


@pytest.mark.filterwarnings("ignore")
def test_tracers_and_transforms_see_a_repeated_call(warm):
    x, weight = warm
    other = torch.randn(3, 2, 8)
    assert_near(torch.vmap(lambda x: functional.linear(x, weight))(other), other @ weight.T)
    traced = torch.jit.trace(functional.linear, warm)
    assert_near(traced(other[0], weight), other[0] @ weight.T)
    with torch.profiler.profile() as profile:
        functional.linear(x, weight)
    assert "qmoe::linear" in {event.name for event in profile.events()}


def test_function_modes_and_subclasses_see_a_repeated_call(warm):
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Marked(torch.Tensor):
        pass

    with Mode():
        functional.linear(*warm)
    assert torch.ops.qmoe.linear.default in seen
    assert type(functional.linear(warm[0].as_subclass(Marked), warm[1])) is Marked


@needs_kernels
def test_a_repeated_call_follows_the_backend_and_goes_on_a_tape(warm):
    x, weight = warm
    with qmoe.use_backend("torch"), mock.patch("qmoe.kernels.cpu._library.run") as run:
        assert_near(functional.linear(x, weight), x @ weight.T)
    assert not run.called
    with (tape := Tape()).record():
        y = functional.linear(x, weight)
    x += 1
    tape.play()
    assert_near(y, x @ weight.T)


def test_signatures_are_not_kept_without_end(monkeypatch):
    monkeypatch.setattr(_op, "_MOST_SIGNATURES", 4)
    for width in range(1, 20):
        functional.rms_norm(torch.ones(width), torch.ones(width))
    assert 0 < len(_op._OPS[torch.ops.qmoe.rms_norm.default]._shortcuts) <= 4
