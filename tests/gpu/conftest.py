import gpu_steps
import pytest

import voxloss


@pytest.fixture(params=gpu_steps.NAMES)
def step_name(request):
    return request.param


@pytest.fixture(autouse=True)
def _errors_are_deferred_and_none_is_left(monkeypatch):
    monkeypatch.delenv("VOXLOSS_SYNC_CHECKS", raising=False)
    yield
    voxloss.check_errors()
