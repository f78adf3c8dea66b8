"""The same values at other places in memory. Gaps hold poison, so that a stray read shows."""

import torch


def _poisoned(shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point else 111).to(dtype)


def contiguous(tensor):
    return tensor.contiguous()


def misaligned(tensor):
    storage = _poisoned((tensor.numel() + 65,), tensor.dtype)
    return storage[1 : tensor.numel() + 1].view(tensor.shape).copy_(tensor)


def _classes_last(arrange, tensor):
    return arrange(tensor.movedim(1, -1)).movedim(-1, 1) if tensor.dim() > 1 else arrange(tensor)


def channels_last(tensor):
    return _classes_last(contiguous, tensor)


def misaligned_channels_last(tensor):
    return _classes_last(misaligned, tensor)


def cropped(tensor):
    larger = _poisoned([size + 1 for size in tensor.shape], tensor.dtype)
    return larger[(slice(1, None),) * tensor.dim()].copy_(tensor)


def every_second(tensor):
    return _poisoned((*tensor.shape, 2), tensor.dtype)[..., 0].copy_(tensor)


def transposed(tensor):
    axes = tuple(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


UNCOPIED = (contiguous, misaligned, channels_last, misaligned_channels_last)
ALL = (*UNCOPIED, cropped, every_second, transposed)
