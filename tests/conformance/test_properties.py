"""Hostile labels, against a reading of the rules in plain Python."""

import math
import re

import torch
import torch.nn.functional as F
from agreement import FLOATS, assert_results_agree, run, run_in_float64
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import voxloss

# The fixture only chooses the kernels, so it need not be set up again for each example.
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64)
# Values that turn into a class or an ignore_index when they are wrapped, cut short or rounded.
POWERS = [sign * 2**bits for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63) for sign in (1, -1)]
EDGES = [n for p in [0, *POWERS] for n in (p - 100, p - 1, p, p + 1) if -(2**63) <= n < 2**63]
FRACTIONS = [math.nan, math.inf, -math.inf, -0.0, 0.5, -0.5, 1e-7, 0.99999, 1.001, -100.5, 3e38]


def hostile_values(dtype):
    if dtype.is_floating_point:
        return st.sampled_from(FRACTIONS + [float(n) for n in EDGES])
    limits = torch.iinfo(dtype)
    return st.sampled_from([n for n in EDGES if limits.min <= n <= limits.max])


@st.composite
def labelled_problems(draw):
    classes = draw(st.sampled_from([2, 3, 5, 20, 127]))
    shape = (draw(st.integers(1, 2)), draw(st.integers(1, 5)), draw(st.integers(1, 15)))
    dtype = draw(st.sampled_from(INTEGERS + FLOATS))
    torch.manual_seed(draw(st.integers(0, 9)))
    values = torch.randint(classes, shape).flatten().tolist()
    planted = draw(st.lists(hostile_values(dtype), max_size=3))
    for value in planted:
        values[draw(st.integers(0, len(values) - 1))] = value
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    labels = torch.tensor(values, dtype=wide).to(dtype).view(shape)
    likely = [-100, 1, *(int(value) for value in planted if value in EDGES)]
    ignore_index = draw(st.sampled_from(likely) | st.sampled_from(EDGES))
    v = torch.randint(3, shape) if draw(st.booleans()) else None
    return torch.randn(shape[0], classes, *shape[1:]), labels, ignore_index, v


@seeded
@given(problem=labelled_problems())
def test_a_label_is_a_class_or_skipped_or_reported(backend, problem):
    input, labels, ignore_index, v = problem
    weight, counts = torch.rand(input.shape[1]), torch.ones(labels.shape) if v is None else v
    # Python compares ints and floats exactly.
    cleaned = [
        -100
        if label == ignore_index or count == 0
        else label
        if label in range(input.shape[1])
        else None
        for label, count in zip(labels.flatten().tolist(), counts.flatten().tolist(), strict=True)
    ]
    options = {"ignore_index": ignore_index, "voxel_weight": v, "reduction": "none"}

    def in_torch(input, weight):
        target = torch.tensor(cleaned).long().view(labels.shape)
        return counts * F.cross_entropy(input, target, weight, reduction="none")

    for function in (voxloss.cross_entropy, voxloss.reference.cross_entropy):
        if None in cleaned:
            first = torch.unravel_index(torch.tensor(cleaned.index(None)), labels.shape)
            with backend.raises(
                IndexError, match=re.escape(f"at position {tuple(map(int, first))}")
            ):
                run(function, backend.device, input, labels, weight, **options)
        else:
            got = run(function, backend.device, input, labels, weight, **options)
            assert_results_agree(got, run_in_float64(in_torch, input, weight), input.dtype)


@seeded
@given(data=st.data(), dtype=st.sampled_from(INTEGERS), size=st.integers(1, 70))
def test_an_integer_dense_target_is_binary_or_skipped_or_reported(backend, data, dtype, size):
    values = [i % 2 for i in range(size)]
    hostile = data.draw(hostile_values(dtype))
    values[data.draw(st.integers(0, size - 1))] = hostile
    ignore_index = data.draw(st.sampled_from([None, hostile, 0, 255, -100]))
    input, target = torch.randn(size), torch.tensor(values)
    options = {"ignore_index": ignore_index, "reduction": "none"}

    def in_torch(input):
        losses = F.binary_cross_entropy_with_logits(input, (target == 1).double(), reduction="none")
        return losses * torch.tensor([value != ignore_index for value in values])

    for source in (voxloss, voxloss.reference):
        call = (source.binary_cross_entropy_with_logits, backend.device, input, target.to(dtype))
        if hostile in (0, 1, ignore_index):
            assert_results_agree(
                run(*call, **options), run_in_float64(in_torch, input), input.dtype
            )
        else:
            found = rf"holds {hostile} at position \({values.index(hostile)},\)"
            with backend.raises(RuntimeError, match=found):
                run(*call, **options)
