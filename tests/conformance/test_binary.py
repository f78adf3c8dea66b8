"""The two forms of binary cross-entropy: torch's results, and the added arguments by hand."""

import itertools
import math

import arrangements
import pytest
import torch
import torch.nn.functional as F
from agreement import (
    FLOATS,
    assert_like_reference,
    assert_like_torch,
    assert_results_agree,
    run,
    run_in_float64,
)

import voxloss

ON_LOGITS, ON_PROBABILITIES = "binary_cross_entropy_with_logits", "binary_cross_entropy"
each_form = pytest.mark.parametrize("name", [ON_LOGITS, ON_PROBABILITIES], ids=["logits", "p"])


def input_for(name, shape):
    return 3 * torch.randn(shape) if name == ON_LOGITS else torch.rand(shape) * 0.98 + 0.01


def both_sources(name):
    return getattr(voxloss, name), getattr(voxloss.reference, name)


@each_form
@pytest.mark.parametrize("shape", [(), (0,), (37,), (5, 3), (2, 0, 3), (2, 3, 5, 7)], ids=str)
def test_every_option_of_torch(backend, name, shape):
    weights = [{}, {"weight": torch.rand(shape)}]
    if name == ON_LOGITS:
        weights += [{"weight": torch.rand(shape[-1:]), "pos_weight": 3 * torch.rand(shape[1:])}]
    for options, reduction in itertools.product(weights, ("mean", "sum", "none")):
        input, target = input_for(name, shape), torch.rand(shape)
        assert_like_torch(backend, name, input, target, reduction=reduction, **options)


@pytest.mark.parametrize("arrange", [arrangements.contiguous, arrangements.channels_last])
def test_weights_broadcast_along_any_axes(backend, arrange):
    shape = (2, 3, 4, 18)
    shapes = list(itertools.product(*[(1, size) for size in shape]))
    input, target = arrange(torch.randn(shape)), torch.rand(shape)
    for i, sizes in enumerate(shapes):
        options = {"weight": torch.rand(sizes), "pos_weight": torch.rand(shapes[-i][i % 4 :])}
        assert_like_torch(backend, ON_LOGITS, input, target, reduction="none", **options)


def test_logits_take_targets_and_weights_of_any_size_and_sign(backend):
    input, target, weight, pos_weight = torch.randn(4, 2, 3, 9)
    assert_like_torch(backend, ON_LOGITS, input, target, weight, pos_weight=pos_weight)


def test_probabilities_at_the_edges_are_clamped_as_in_torch(backend):
    edges = torch.tensor([0, 1, 1e-45, 1e-38, 1e-20, 1e-7, 1 - 2**-24])
    input, target = torch.cartesian_prod(edges, torch.tensor([0, 0.25, 1])).T.contiguous()
    exact = run_in_float64(F.binary_cross_entropy, input, target, reduction="none")
    for function in both_sources(ON_PROBABILITIES):
        got = run(function, backend.device, input, target, reduction="none")
        # The slope divides by at least 1e-12, which magnifies the last bit of a denormal to 1e-33.
        torch.testing.assert_close(got, exact, rtol=5e-7, atol=1e-33, check_dtype=False)


@each_form
def test_every_dtype_and_arrangement(backend, name):
    shape, arranged = (2, 3, 4, 5), itertools.cycle(arrangements.ALL)
    for dtype, other in itertools.product(FLOATS, FLOATS):
        input = next(arranged)(input_for(name, shape).to(dtype))
        target, weight = (next(arranged)(torch.rand(shape).to(other)) for _ in range(2))
        assert_like_torch(backend, name, input, target, weight)


@each_form
def test_hard_targets_of_any_dtype_give_the_same_bits(backend, name):
    input, target = input_for(name, (2, 3, 29)), torch.randint(2, (2, 3, 29))
    expected = run(getattr(voxloss, name), backend.device, input, target.float())
    for dtype in (torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int32, torch.int64):
        got = run(getattr(voxloss, name), backend.device, input, target.to(dtype))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@each_form
def test_a_single_channel_may_be_on_any_of_the_tensors(backend, name):
    tensors = (input_for(name, (2, 4, 5)), torch.randint(2, (2, 4, 5)), torch.rand(2, 4, 5))

    def result(input, target, v):
        loss, gradient = run(getattr(voxloss, name), backend.device, input, target, voxel_weight=v)
        return loss, gradient.view(2, 4, 5)

    for forms in itertools.product(*[(x, x.unsqueeze(1)) for x in tensors]):
        torch.testing.assert_close(result(*forms), result(*tensors))


@each_form
@pytest.mark.parametrize("map_shape", [(2, 3, 6), (2, 1, 6), (2, 6), (1, 3, 1)], ids=str)
def test_a_voxel_weight_is_a_multiplicity_and_ignored_elements_vanish(backend, name, map_shape):
    input, target = input_for(name, (2, 3, 6)), torch.randint(3, (2, 3, 6))
    v = torch.randint(4, map_shape)
    counts = (v if v.dim() == 3 else v.unsqueeze(1)) * (target != 2)

    def with_repeats(input):
        repeated = (x.flatten().repeat_interleave(counts.flatten()) for x in (input, target))
        return getattr(F, name)(*(x.double() for x in repeated))

    exact = run_in_float64(with_repeats, input)
    input[counts == 0] = math.nan
    target[(counts == 0) & (target != 2)] = 77
    for function in both_sources(name):
        got = run(function, backend.device, input, target, ignore_index=2, voxel_weight=v)
        assert_results_agree(got, exact, torch.float32)
        assert not got[1][counts == 0].any()


@each_form
def test_every_denominator(backend, name):
    input, target = (
        input_for(name, (2, 2, 2)),
        torch.tensor([0, 1, 9, 0.5, 1, 1, 9, 0]).view(2, 2, 2),
    )
    v, weight = torch.tensor([[[3.0, 0]]]), torch.tensor([[2.0], [5]])

    def by_hand(input, divisor):
        losses = getattr(F, name)(input, target.double().clamp(max=1), reduction="none")
        return (losses * v * weight * (target != 9)).sum() / divisor

    for denominator, divisor in [(None, 6), ("valid", 6), ("all", 8), ("batch", 2), (2.5, 2.5)]:
        options = {"ignore_index": 9, "voxel_weight": v, "denominator": denominator}
        got = assert_like_reference(backend, name, input, target, weight, **options)
        assert_results_agree(got, run_in_float64(by_hand, input, divisor), torch.float32)


def test_an_infinite_logit_costs_nothing_or_inf(backend):
    input = torch.tensor([math.inf, math.inf, math.inf, -math.inf, -math.inf, -math.inf])
    target = torch.tensor([1, 0.5, 0, 0, 0.5, 1])
    loss, _ = assert_like_reference(backend, ON_LOGITS, input, target, reduction="none")
    assert loss.tolist() == [0, math.inf, math.inf] * 2
    options = {"weight": torch.zeros(6), "reduction": "none"}
    loss, gradient = assert_like_reference(backend, ON_LOGITS, input, target, **options)
    assert not loss.any() and not gradient.any()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_nan_logit_spoils_the_loss_and_gradient(backend, dtype):
    input = torch.randn(2, 3, 11).to(dtype)
    input[1, 2, 10] = math.nan
    for function, target in itertools.product(both_sources(ON_LOGITS), (0.0, 1.0)):
        loss, gradient = run(function, backend.device, input, torch.full(input.shape, target))
        assert loss.isnan()
        assert torch.equal(gradient.isnan(), input.isnan())


@each_form
def test_the_modules_pass_on_every_option(backend, name):
    input, target, v = input_for(name, (2, 3, 9)), torch.randint(3, (2, 3, 9)), torch.rand(2, 9)
    kind = voxloss.BCEWithLogitsLoss if name == ON_LOGITS else voxloss.BCELoss
    options = {"weight": torch.rand(9), "ignore_index": 2}
    if name == ON_LOGITS:
        options["pos_weight"] = torch.rand(3, 1)
    for built, called in [
        ({"reduction": "none"}, {}),
        ({"denominator": "valid"}, {}),
        ({"denominator": "valid"}, {"denominator": 4}),
        ({"denominator": 0, "if_empty": 5.0}, {}),
    ]:
        everything = {**options, **built, **called, "voxel_weight": v}
        expected = run(getattr(voxloss, name), backend.device, input, target, **everything)
        module = kind(**options, **built).to(backend.device)
        got = run(module, backend.device, input, target, v, **called)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
