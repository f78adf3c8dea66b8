"""Capture and replay of CUDA graphs."""

import pytest
import torch
from gpu_steps import assert_same_bits, capture, make_step, run_in_fresh_process

import voxloss

pytestmark = pytest.mark.gpu


def test_a_replay_gives_the_eager_result(step_name):
    step = make_step(step_name)
    graph, results = capture(step)
    for _ in range(3):
        step.logits.normal_()
        step.voxel_weight.uniform_()
        graph.replay()
        assert_same_bits(results, step())


def test_a_replay_adds_to_the_meter():
    step = make_step("labels")
    meter = voxloss.SegmentationMeter(5, ignore_index=255)
    graph, _ = capture(lambda: meter.update(step.logits, step.target))
    once = meter.compute().confusion.clone()
    graph.replay()
    graph.replay()
    assert once.sum() == (step.target != 255).sum().item()
    assert_same_bits(meter.compute().confusion, 3 * once)


def test_each_bad_replay_is_reported_by_check_errors():
    step = make_step("labels")
    expected = step()
    graph, results = capture(step)
    good = step.target.clone()
    for label in (7, -3):
        step.target[1, 2, 3, 4] = label
        graph.replay()
        assert results[0].isnan()
        with pytest.raises(IndexError, match=rf"holds {label} at position \(1, 2, 3, 4\)"):
            voxloss.check_errors()
        step.target.copy_(good)
        graph.replay()
        voxloss.check_errors()
        assert_same_bits(results, expected)


@pytest.mark.parametrize("sync_checks", ["0", "1"])
def test_a_capture_neither_raises_nor_loses_a_pending_error(monkeypatch, sync_checks):
    step, bad = make_step("labels"), make_step("labels")
    expected = step()
    bad.target[0, 0, 0, 1] = 5
    bad()
    torch.cuda.synchronize()
    monkeypatch.setenv("VOXLOSS_SYNC_CHECKS", sync_checks)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    with pytest.raises(IndexError, match="holds 5"):
        voxloss.check_errors()
    graph.replay()
    assert_same_bits(results, expected)


def test_the_very_first_call_can_be_captured():
    """It allocates the error record, which a capture would normally forbid."""
    run_in_fresh_process("""
        step = make_step("labels")
        voxloss.load(device="cuda")
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = step.criterion(step.logits, step.target, step.voxel_weight)
        graph.replay()
        assert_same_bits(loss, step()[0])
    """)
