"""Running a loss on a back end, and judging it against the same call in float64 on the CPU."""

import torch
import torch.nn.functional as F

import voxloss

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# Rounding errors allowed, in ulps of the largest value in the computing type. test_guarantees.py
# holds the kernels to the tighter bounds that are promised.
ULPS = 16


def real_dtype(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def _storage_of(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def _viewed_like(storage, tensor):
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def moved(value, device):
    """A copy on `device` with the same strides and storage offset, which `.to` would tidy up."""
    if not isinstance(value, torch.Tensor):
        return value
    return _viewed_like(_storage_of(value).to(device, copy=True), value)


def as_network_output(tensor, device):
    """The same, but requiring grad without being a leaf."""
    return _viewed_like(_storage_of(tensor).to(device).requires_grad_().clone(), tensor)


def widened(value):
    is_floating = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.double().contiguous() if is_floating else value


def upstream_for(output):
    """Uneven, and the same for every dtype and device."""
    return (torch.arange(output.numel()) * 7 % 11 / 8 + 0.25).reshape(output.shape).to(output)


def run(function, device, input, *args, **kwargs):
    """The loss and the gradient of `input`, back on the CPU."""
    x = as_network_output(input, device)
    args = [moved(value, device) for value in args]
    loss = function(x, *args, **{name: moved(value, device) for name, value in kwargs.items()})
    (gradient,) = torch.autograd.grad(loss, x, upstream_for(loss))
    return loss.detach().cpu(), gradient.cpu()


def run_in_float64(function, *args, **kwargs):
    options = {name: widened(value) for name, value in kwargs.items()}
    return run(function, "cpu", *map(widened, args), **options)


def assert_agrees(got, exact, scale=0.0, note=""):
    """`scale` is the size of the terms, for results that may have cancelled to less."""
    largest = max(exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0, scale)
    stored, computed = torch.finfo(got.dtype), torch.finfo(real_dtype(got.dtype))
    atol = ULPS * computed.eps * largest + stored.tiny * stored.eps
    bounds = {"rtol": stored.eps / 2, "atol": atol, "equal_nan": True}
    # assert_close explains a mismatch, but costs more than the kernels do.
    if got.shape != exact.shape or not torch.allclose(got.double(), exact, **bounds):
        torch.testing.assert_close(got.double(), exact, **bounds, msg=lambda m: f"{m}\n{note}")


def assert_results_agree(got, exact, dtype, note=""):
    assert (got[0].dtype, got[1].dtype) == (real_dtype(dtype), dtype), note
    assert_agrees(got[0], exact[0], scale=1, note=f"in the loss. {note}")
    voxels = max(got[1].numel(), 1)
    assert_agrees(got[1], exact[1], scale=1 / voxels, note=f"in the gradient. {note}")


def _describe(args, kwargs):
    def short(x):
        return (x.dtype, tuple(x.shape), x.stride()) if isinstance(x, torch.Tensor) else x

    return f"{[short(x) for x in args]} { {name: short(x) for name, x in kwargs.items()} }"


def assert_like_reference(backend, name, input, *args, **kwargs):
    got = run(getattr(voxloss, name), backend.device, input, *args, **kwargs)
    exact = run_in_float64(getattr(voxloss.reference, name), input, *args, **kwargs)
    assert_results_agree(got, exact, input.dtype, _describe((input, *args), kwargs))
    return got


def assert_like_torch(backend, name, input, *args, **kwargs):
    """Holds the kernels to torch's result, and on one back end of each device the reference."""
    exact = run_in_float64(getattr(F, name), input, *args, **kwargs)
    with_reference = backend.name in ("baseline", "cuda")
    for source in (voxloss, voxloss.reference) if with_reference else (voxloss,):
        got = run(getattr(source, name), backend.device, input, *args, **kwargs)
        note = f"{source.__name__} {_describe((input, *args), kwargs)}"
        assert_results_agree(got, exact, input.dtype, note)
