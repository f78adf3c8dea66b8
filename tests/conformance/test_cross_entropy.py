"""`cross_entropy` and `CrossEntropyLoss`: torch's results, and the added arguments by hand."""

import itertools
import math

import arrangements
import numpy as np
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

REDUCTIONS = ("mean", "sum", "none")
LABEL_DTYPES = (
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *FLOATS,
)


def labels_for(shape):
    return torch.randint(shape[1], (shape[0], *shape[2:])) if len(shape) > 1 else torch.tensor(1)


@pytest.mark.parametrize("shape", [(5,), (7, 3), (2, 3, 5), (2, 4, 5, 7), (1, 2, 3, 4, 5)], ids=str)
def test_every_option_of_torch(backend, shape):
    axis = min(len(shape) - 1, 1)
    targets = [
        {"target": labels_for(shape)},
        {"target": labels_for(shape), "ignore_index": 0},
        {"target": torch.randn(shape).softmax(axis)},
    ]
    for target, weight, reduction, smoothing in itertools.product(
        targets, (None, torch.rand(shape[axis])), REDUCTIONS, (0.0, 0.2)
    ):
        options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
        assert_like_torch(backend, "cross_entropy", 3 * torch.randn(shape), **target, **options)


ODD_CALLS = {
    "one class": lambda: (torch.randn(2, 1, 3), torch.zeros(2, 3, dtype=torch.long), {}),
    "one soft class": lambda: (torch.randn(2, 1, 3), torch.rand(2, 1, 3), {"reduction": "none"}),
    "soft targets of any size and sign": lambda: (torch.randn(2, 3, 4), torch.randn(2, 3, 4), {}),
    "soft targets without classes": lambda: (torch.randn(2, 0), torch.rand(2, 0), {}),
    "default ignore_index": lambda: (torch.randn(3, 2), torch.tensor([1, -100, 0]), {}),
}
ODD_OPTIONS = [
    {"label_smoothing": 1.0},
    {"label_smoothing": -0.5},
    {"label_smoothing": np.float32(0.25)},
    {"ignore_index": np.int16(1)},
    {"ignore_index": torch.tensor(1)},
    {"ignore_index": -(2**63)},
    {"weight": torch.tensor([1.0, 0, 3]), "label_smoothing": 0.1},
    {"weight": torch.tensor([1.0, -2, 9]), "reduction": "sum"},
    {"weight": torch.tensor([1.0, 2, 3]).view(3, 1, 1)},
]


@pytest.mark.parametrize("name", ODD_CALLS)
def test_odd_calls_that_torch_accepts(backend, name):
    input, target, options = ODD_CALLS[name]()
    assert_like_torch(backend, "cross_entropy", input, target, **options)


def test_odd_options_that_torch_accepts(backend):
    shape = (2, 3, 4, 5)
    for options in ODD_OPTIONS:
        assert_like_torch(
            backend, "cross_entropy", torch.randn(shape), labels_for(shape), **options
        )


@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 4, 4), (2, 3, 0), (2, 3, 0, 4)], ids=str)
def test_empty_tensors(backend, shape):
    for target, reduction in itertools.product((labels_for(shape), torch.rand(shape)), REDUCTIONS):
        assert_like_torch(backend, "cross_entropy", torch.randn(shape), target, reduction=reduction)


def test_every_form_of_labels_gives_the_same_bits(backend):
    input, labels = torch.randn(2, 5, 3, 13), labels_for((2, 5, 3, 13))
    labels[0, 1] = 120

    def result(labels):
        return run(voxloss.cross_entropy, backend.device, input, labels, ignore_index=120)

    expected = result(labels)
    for dtype, arrange in itertools.product(LABEL_DTYPES, arrangements.ALL):
        torch.testing.assert_close(result(arrange(labels.to(dtype))), expected, rtol=0, atol=0)
    torch.testing.assert_close(result(labels.unsqueeze(1)), expected, rtol=0, atol=0)
    torch.testing.assert_close(result(labels == 1), result((labels == 1).long()), rtol=0, atol=0)


def test_labels_are_compared_by_value(backend):
    # -100, the default ignore_index, wraps to 156.
    input, labels = torch.randn(2, 200), torch.tensor([156, 199])
    exact = run_in_float64(F.cross_entropy, input, labels)
    for function in (voxloss.cross_entropy, voxloss.reference.cross_entropy):
        got = run(function, backend.device, input, labels.to(torch.uint8))
        assert_results_agree(got, exact, torch.float32)


def test_one_hot_targets_of_any_dtype_equal_labels(backend):
    input, labels = torch.randn(2, 4, 37), labels_for((2, 4, 37))
    exact = run_in_float64(F.cross_entropy, input, labels)
    for dtype in (torch.bool, *LABEL_DTYPES):
        one_hot = F.one_hot(labels, 4).movedim(-1, 1).to(dtype)
        got = run(voxloss.cross_entropy, backend.device, input, one_hot)
        assert_results_agree(got, exact, torch.float32, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_dtypes_mix(backend, dtype):
    shape = (2, 3, 21)
    for other in FLOATS:
        weight, soft = torch.rand(3).to(other), torch.rand(shape).to(other)
        for target in (labels_for(shape), soft):
            assert_like_torch(
                backend, "cross_entropy", torch.randn(shape).to(dtype), target, weight
            )


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "soft"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_voxel_weight_is_a_multiplicity(backend, reduction, soft):
    input, counts = torch.randn(50, 4), torch.randint(4, (50,))
    target = torch.rand(50, 4) if soft else labels_for(input.shape)
    options = {"weight": torch.rand(4), "reduction": reduction, "label_smoothing": 0.1}

    def with_repeats(input, target, **options):
        repeated = (x.repeat_interleave(counts, 0) for x in (input, target))
        return F.cross_entropy(*repeated, **options)

    exact = run_in_float64(with_repeats, input, target, **options)
    for function in (voxloss.cross_entropy, voxloss.reference.cross_entropy):
        got = run(function, backend.device, input, target, voxel_weight=counts, **options)
        assert_results_agree(got, exact, torch.float32)


def test_maps_of_any_dtype_and_broadcast_shape(backend):
    input, labels = torch.randn(2, 3, 4, 9), labels_for((2, 3, 4, 9))
    shapes = [*itertools.product((1, 2), (1, 4), (1, 9)), (2, 1, 4, 9), (1, 1, 4, 1), ()]
    dtypes = (torch.bool, torch.float8_e4m3fn, *LABEL_DTYPES)
    for shape, dtype in zip(itertools.cycle(shapes), dtypes):
        v = torch.randint(1 if shape == () else 0, 4, shape).to(dtype)
        full = v.double().squeeze(1) if len(shape) == 4 else v.double()
        exact = run_in_float64(
            lambda x, y, v: F.cross_entropy(x, y, reduction="none") * v, input, labels, full
        )
        got = run(
            voxloss.cross_entropy, backend.device, input, labels, reduction="none", voxel_weight=v
        )
        assert_results_agree(got, exact, torch.float32, (shape, dtype))


def test_every_denominator(backend):
    input, labels = torch.randn(2, 3, 5), torch.tensor([[0, 1, 2, 9, 9], [2, 2, 1, 0, 9]])
    v, weight = torch.tensor([[1.0, 0, 2, 5, 1]]), torch.tensor([1.0, 2, 4])
    divisors = [(None, 9 + 13), ("valid", 7), ("all", 10), ("batch", 2), (5, 5), (-0.5, -0.5)]
    divisors += [(torch.tensor(3, dtype=dtype), 3) for dtype in (torch.int64, *FLOATS)]

    def by_hand(input, weight, divisor):
        losses = F.cross_entropy(input, labels, weight, ignore_index=9, reduction="none")
        return (v * losses).sum() / divisor

    for denominator, divisor in divisors:
        options = {"ignore_index": 9, "voxel_weight": v, "denominator": denominator}
        got = assert_like_reference(backend, "cross_entropy", input, labels, weight, **options)
        exact = run_in_float64(by_hand, input, weight, divisor)
        assert_results_agree(got, exact, torch.float32, denominator)


def test_a_denominator_may_stay_on_the_cpu(backend):
    input, labels = torch.randn(5, 3), labels_for((5, 3))
    module = voxloss.CrossEntropyLoss(denominator=torch.tensor(5))
    exact = run_in_float64(F.cross_entropy, input, labels)
    assert_results_agree(run(module, backend.device, input, labels), exact, torch.float32)


def test_an_input_without_a_batch_axis_is_a_batch_of_one(backend):
    input, label = torch.randn(4), torch.tensor(2)
    for shape in ((), (1,)):
        options = {"voxel_weight": torch.full(shape, 3.0), "denominator": "batch"}
        loss, _ = assert_like_reference(
            backend, "cross_entropy", input, label.view(shape), **options
        )
        torch.testing.assert_close(loss, 3 * F.cross_entropy(input, label))


@pytest.mark.parametrize("soft", [False, True], ids=["labels", "soft"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_voxels_that_do_not_count_add_exactly_nothing(backend, reduction, soft):
    input, v = torch.randn(2, 3, 40), torch.ones(2, 40)
    target = torch.rand(input.shape) if soft else labels_for(input.shape)
    v[:, :4] = 0
    dirty_input, dirty_target = input.clone(), target.clone()
    dirty_input[:, 0, :4] = torch.tensor([math.nan, math.inf, -math.inf, 1e38])
    dirty_target[..., :2] = math.nan if soft else 77
    if not soft:
        target[:, 4] = dirty_target[:, 4] = -100
        dirty_input[:, :, 4] = math.nan
    options = {"voxel_weight": v, "reduction": reduction, "label_smoothing": 0.1}
    for function in (voxloss.cross_entropy, voxloss.reference.cross_entropy):
        clean = run(function, backend.device, input, target, **options)
        dirty = run(function, backend.device, dirty_input, dirty_target, **options)
        torch.testing.assert_close(dirty, clean, rtol=0, atol=0)
        assert not dirty[1][:, :, :4].any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_non_finite_logit_spoils_the_loss_and_gradient(backend, dtype, value):
    for classes, spoilt, soft in itertools.product((2, 20), (0, 1), (False, True)):
        input, labels = torch.randn(1, classes, 19).to(dtype), torch.zeros(1, 19, dtype=torch.long)
        input[0, spoilt, 17] = value
        target = F.one_hot(labels, classes).movedim(-1, 1) if soft else labels
        for function in (voxloss.cross_entropy, voxloss.reference.cross_entropy):
            loss, gradient = run(function, backend.device, input, target)
            assert not loss.isfinite()
            assert not gradient[0, :, 17].isfinite().all()


def test_a_class_of_probability_zero_costs_nothing_or_inf(backend):
    input = torch.tensor([[-math.inf, 0.0, 0.0]])
    no_weight = torch.tensor([0.0, 1, 1])
    for target, options, expected in [
        (torch.tensor([[0.0, 1, 0]]), {}, math.log(2)),
        (torch.tensor([[0.5, 0.5, 0]]), {}, math.inf),
        (torch.tensor([[0.5, 0.5, 0]]), {"weight": no_weight}, math.log(2) / 2),
        (torch.tensor([0]), {}, math.inf),
        (torch.tensor([0]), {"weight": no_weight}, 0),
        (torch.tensor([1]), {"label_smoothing": 0.3}, math.inf),
        (torch.tensor([1]), {"label_smoothing": 0.3, "weight": no_weight}, 0.9 * math.log(2)),
    ]:
        loss, gradient = assert_like_reference(
            backend, "cross_entropy", input, target, reduction="sum", **options
        )
        assert loss.item() == pytest.approx(expected)
        assert gradient.isfinite().all()


def test_the_module_passes_on_every_option(backend):
    input, labels, v = torch.randn(2, 3, 9), labels_for((2, 3, 9)), torch.rand(2, 9)
    options = {"weight": torch.rand(3), "ignore_index": 1, "label_smoothing": 0.1}
    for built, called in [
        ({"reduction": "none"}, {}),
        ({"denominator": "valid"}, {}),
        ({"denominator": "valid"}, {"denominator": 4}),
        ({"denominator": 0, "if_empty": 5.0}, {}),
    ]:
        module = voxloss.CrossEntropyLoss(**options, **built).to(backend.device)
        everything = {**options, **built, **called, "voxel_weight": v}
        expected = run(voxloss.cross_entropy, backend.device, input, labels, **everything)
        got = run(module, backend.device, input, labels, v, **called)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    unbatched = (torch.randn(3), torch.tensor(2))
    got = run(voxloss.CrossEntropyLoss(reduction="none"), backend.device, *unbatched)
    assert_results_agree(got, run_in_float64(F.cross_entropy, *unbatched), torch.float32)
