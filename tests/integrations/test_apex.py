"""`shardwise.apex` on the cases of apex's and Megatron's fused softmax tests.

Theirs compare the fused path with the unfused one. Ours are one kernel, so the judge is fp64.
"""

import inspect
import itertools

import pytest
import torch

import shardwise as sw
from shardwise import apex
from shardwise.apex import AttnMaskType
from shardwise.ops.softmax import api
from tests.megatron import megatron_on_cpu

HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["as on a CPU", "as on a GPU"])
def autocast_widens(request, monkeypatch):
    """On a GPU, autocast runs softmax in fp32."""
    if request.param == "as on a GPU":
        monkeypatch.setattr(api, "_AUTOCAST_WIDENS", ("cpu",))
    return request.param == "as on a GPU"


@pytest.fixture
def megatron():
    with megatron_on_cpu():
        from megatron.core.fusions import fused_softmax

        yield fused_softmax


def fill(scores, mask):
    return scores.masked_fill_(mask, -10000.0)


def module(kind, dtype=torch.float32, fusion=False, in_fp32=True, scale=None, cls=None):
    flags = dtype == torch.float16, dtype == torch.bfloat16
    return (cls or apex.FusedScaleMaskSoftmax)(*flags, kind, fusion, fill, in_fp32, scale)


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def assert_is_softmax(function, x, hidden=None, scale=None, offset=None, dtype=None):
    """The result, rounded once to `dtype`, and the gradient. A wholly hidden row gives zeros."""
    dtype, before = dtype or x.dtype, x.clone()
    out = function(x.requires_grad_())
    assert out.dtype == dtype and torch.equal(x, before)
    wide = x.detach().to(dtype).double().requires_grad_()
    logits = wide * (scale or 1)
    terms = (logits - (top := logits.detach().amax(-1, keepdim=True))).exp()
    terms = terms if hidden is None else terms.masked_fill(hidden, 0)
    extra = 0 if offset is None else (offset.double().view(-1, 1, 1) - top).exp()
    total = terms.sum(-1, keepdim=True) + extra
    exact, grad, eps = (
        terms / total.where(total > 0, 1),
        torch.rand_like(out),
        torch.finfo(dtype).eps,
    )
    torch.testing.assert_close(out.double(), exact, rtol=eps + 2e-6, atol=1e-7)
    found, right = (
        torch.autograd.grad(out, x, grad),
        torch.autograd.grad(exact, wide, grad.double()),
    )
    torch.testing.assert_close(found[0].double(), right[0], rtol=0, atol=2 * eps * (scale or 1))


def apex_masks(shape):
    """Each mask type with its mask, and what that hides."""
    batch, _, queries, keys = shape
    padding = torch.rand(batch, 1, queries, keys) < 0.5
    yield AttnMaskType.padding, padding, padding
    yield AttnMaskType.padding, None, None
    if queries == keys:
        yield AttnMaskType.causal, future(keys).repeat(batch, 1, 1, 1), future(keys)
        yield AttnMaskType.causal, future(keys)[None, None], future(keys)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", [(4, 12, 24, 24), (32, 12, 4, 214)])
@pytest.mark.parametrize(("scale", "in_fp32"), [(None, False), (None, True), (2.0, True)])
def test_both_paths_on_apexs_cases(dtype, shape, scale, in_fp32):
    for (kind, mask, hidden), fusion in itertools.product(apex_masks(shape), [True, False]):
        softmax = module(kind, dtype, fusion, in_fp32, scale)
        x = torch.randn(shape).to(dtype)
        assert_is_softmax(lambda x, f=softmax, mask=mask: f(x, mask), x, hidden, scale)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("library", [apex, sw])
def test_under_autocast_the_fused_path_gives_16_bits(library, dtype, autocast_widens):
    for kind, mask, hidden in apex_masks((4, 12, 24, 24)):
        function = library.scaled_masked_softmax
        if kind is AttnMaskType.causal:
            function = library.scaled_upper_triang_masked_softmax
        softmax = module(kind, dtype, True, False, cls=library.FusedScaleMaskSoftmax)
        calls = [lambda x, f=softmax, m=mask: f(x, m), lambda x, f=function, m=mask: f(x, m, 1.0)]
        for call, given in itertools.product(calls, [torch.float32, dtype]):
            x = torch.randn(4, 12, 24, 24).to(given)
            assert_is_softmax(torch.autocast("cpu", dtype)(call), x, hidden, dtype=dtype)


def test_under_autocast_the_rest_keep_their_originals_dtypes(autocast_widens):
    x, half = torch.randn(1, 2, 3, 3), torch.bfloat16
    with torch.autocast("cpu", half):
        assert apex.generic_scaled_masked_softmax(x, future(3), 1.0).dtype == half
        for given in (x, x.half()):
            assert apex.ScaledSoftmax.apply(given, 1.0).dtype == given.dtype
        assert module(AttnMaskType.padding, half)(x, None).dtype == half
        unfused = module(AttnMaskType.padding, half, in_fp32=False)
        assert unfused(x, None).dtype == torch.float32
        assert unfused(x.to(half), None).dtype == (torch.float32 if autocast_widens else half)


@pytest.mark.parametrize("share_hidden", [0.5, 1])
@pytest.mark.parametrize("queries", [1, 2])
def test_the_generic_kernels_lengths(queries, share_hidden):
    softmax = apex.GenericFusedScaleMaskSoftmax(True, False, True, fill, False, None)
    for keys in [1, 2, 3, 4, 5, 8, 10, 11, 13, 128, 256, 1200, 1234]:
        mask = torch.rand(2, 1, queries, keys) < share_hidden
        for call in (
            lambda x, mask=mask: apex.GenericScaledMaskedSoftmax.apply(x, mask, 1.0),
            lambda x, mask=mask: apex.generic_scaled_masked_softmax(x, mask, 1.0),
            lambda x, mask=mask: softmax(x, mask),
        ):
            assert_is_softmax(call, (2 * torch.randn(2, 16, queries, keys)).half(), mask)


@pytest.mark.parametrize("scale", [0.5, 3, torch.tensor(2.0)])
def test_the_function_classes(scale):
    mask = (torch.rand(2, 1, 5, 5) < 0.5).to(torch.uint8)
    for function, shape, arguments, hidden in [
        (apex.ScaledSoftmax, (2, 3, 5, 5), (), None),
        (apex.ScaledMaskedSoftmax, (2, 3, 5, 5), (mask,), mask.bool()),
        (apex.ScaledUpperTriangMaskedSoftmax, (6, 5, 5), (), future(5)),
    ]:

        def call(x, function=function, arguments=arguments):
            return function.apply(x, *arguments, scale)

        if not torch.is_tensor(scale):
            torch._dynamo.reset()
            call = torch.compile(call, fullgraph=True, backend="aot_eager")
        assert_is_softmax(call, torch.randn(shape).half(), hidden, float(scale))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("scale", [None, 0.5, 2.0])
def test_megatrons_unfused_cases(dtype, scale):
    causal, padding = (module(AttnMaskType[k], dtype, scale=scale) for k in ("causal", "padding"))
    mask, offset = (torch.arange(8) < 6).expand(2, 1, 8, 8), 0.01 * torch.randn(4)
    for call, hidden, sink in [
        (lambda x: causal(x, None, None), future(8), None),
        (lambda x: causal(x, None, offset), future(8), offset),
        (lambda x: padding(x, mask, None), mask, None),
    ]:
        assert_is_softmax(call, torch.randn(2, 4, 8, 8).to(dtype), hidden, scale, sink)


def test_equal_scores_share_exactly_and_huge_ones_stay_finite():
    causal, seen, zeros = module(AttnMaskType.causal), torch.ones(32, 32).tril(), torch.zeros(2)
    x, counts = torch.zeros(8, 2, 32, 32), torch.arange(1, 33)[:, None]
    assert torch.equal(causal(x, None, None), (seen / counts).expand_as(x))
    torch.testing.assert_close(causal(x, None, zeros), (seen / (counts + 1)).expand_as(x))
    huge = torch.tensor([1e10, -1e10] * 5)[:9].view(1, 1, 3, 3)
    assert causal(huge, None, zeros[:1]).tolist() == [[[[1, 0, 0], [0, 1, 0], [0.5, 0, 0.5]]]]


@pytest.mark.parametrize("dtypes", list(itertools.product([torch.float32, HALVES[1]], repeat=2)))
def test_offsets_and_their_dtypes_are_megatrons(megatron, dtypes):
    x, offset = (torch.randn(s).to(d) for s, d in zip([(2, 3, 5, 5), 3], dtypes, strict=True))
    results = []
    for library in (apex, megatron):
        one = library.SoftmaxOne(-1, torch.nn.Parameter(offset))
        out = one(x)
        (grad,) = torch.autograd.grad(out[..., 0].sum(), list(one.parameters()))
        kind, cls = library.AttnMaskType.padding, library.FusedScaleMaskSoftmax
        results.append([out, grad, module(kind, in_fp32=False, cls=cls)(x, None, offset)])
    torch.testing.assert_close(*results)


def test_every_name_and_argument_of_megatrons_is_here(megatron):
    classes = {
        n: c for n, c in vars(megatron).items() if getattr(c, "__module__", 0) == megatron.__name__
    }
    assert len(classes) == 5 and set(classes) <= set(apex.__all__)

    def arguments(function):
        found = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in found]

    for name, theirs in classes.items():
        ours = getattr(apex, name)
        assert issubclass(ours, theirs.__base__)
        for member, function in vars(theirs).items():
            if inspect.isroutine(function):
                assert arguments(getattr(ours, member)) == arguments(getattr(theirs, member))


@pytest.mark.parametrize(("keys", "rows"), [(1, 256), (16, 16), (17, 8), (128, 8), (129, 4)])
def test_get_batch_per_block(keys, rows):
    assert apex.FusedScaleMaskSoftmax.get_batch_per_block(4, keys, 4, 4) == rows


def test_a_replaced_path_or_function_is_called():
    class Own(apex.FusedScaleMaskSoftmax):
        def forward_torch_softmax(self, input, mask):
            return "unfused"

    x = torch.zeros(1, 1, 2, 2, dtype=torch.half)
    unfused, fused = (module(AttnMaskType.causal, x.dtype, on, cls=Own) for on in (False, True))
    assert [m.is_kernel_available(None, *x.shape) for m in (unfused, fused)] == [False, True]
    assert unfused(x, None) == "unfused"
    assert fused.fused_softmax_func is apex.scaled_upper_triang_masked_softmax
    fused.fused_softmax_func = lambda x, mask, scale: scale
    assert fused(x, None) == 1.0


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: module(AttnMaskType.padding, in_fp32=False, scale=2.0), "needs softmax_in_fp32"),
        (lambda: apex.GenericFusedScaleMaskSoftmax(1, 1, 1, fill, 1, None), "both set"),
        (lambda: module(AttnMaskType.padding)(torch.ones(2, 2, 2), None), "must be .b, np"),
        (lambda: module(AttnMaskType.causal)(torch.ones(1, 1, 4, 16), None), "self attention"),
        (lambda: apex.scaled_upper_triang_masked_softmax(torch.ones(1, 1, 4, 5), 0, 1), "self att"),
        (lambda: apex.SoftmaxOne()(torch.ones(1, 1, 2, 2)), "zeros add 1"),
    ],
)
def test_a_mistake_raises_what_apex_and_megatron_raise(mistake, message):
    for kind in (RuntimeError, AssertionError, sw.UsageError):
        with pytest.raises(kind, match=message):
            mistake()


def test_one_query_sees_a_whole_cache():
    causal = module(AttnMaskType.causal)
    assert_is_softmax(lambda x: causal(x, None), torch.randn(2, 3, 1, 9))
