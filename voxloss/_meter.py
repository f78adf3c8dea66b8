"""Validation in constant memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from . import _arguments as check
from . import _scoring, _scoring_arguments
from ._errors import check_errors
from ._scores import Scores, Tally, add_to, empty_tally, scores_of, tally_of


class SegmentationMeter:
    """Adds up confusion counts and the loss, batch by batch, and keeps no prediction.

    It is not a module, so a model that holds one cannot cast its counts or broadcast them between
    ranks. It needs no `.to()`: batches are counted on the device that they are on.

    Args:
        num_classes: C. For a sigmoid, the number of channels.
        activation: `"softmax"` predicts the greatest channel, the lowest among equals.
            `"sigmoid"` predicts each channel for itself: 1 above logit 0, or probability 0.5.
        ignore_index: A target value whose voxels are left out.
        input_kind: What `input` holds. By default logits if it is floating, and otherwise labels.
        class_names: Row titles for the printed scores.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        activation: Literal["softmax", "sigmoid"] = "softmax",
        ignore_index: int | None = None,
        input_kind: Literal["logits", "probabilities", "labels"] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        _scoring_arguments.check_options(activation, input_kind)
        self.num_classes = _scoring_arguments.classes(num_classes, activation)
        self.activation = activation
        self.ignore_index = check.ignore_index(ignore_index)
        self.input_kind = input_kind
        self.class_names = _scoring_arguments.class_names(class_names, self.num_classes)
        # One for each device, so that an update never copies between them.
        self._tallies: dict[torch.device, Tally] = {}

    def update(self, input: Tensor, target: Tensor, voxel_weight: Tensor | None = None) -> None:
        """Adds a batch, without waiting for the GPU. A refused batch adds nothing.

        Args:
            input: Logits or probabilities `[N, C, *S]`, or predicted labels.
            target: Labels `[N, *S]` or `[N, 1, *S]`, or a dense target `[N, C, *S]`.
            voxel_weight: A multiplicity in the loss. For the other scores it is only a mask.
        """
        options = self.num_classes, self.activation, self.ignore_index, self.input_kind
        batch = _scoring_arguments.batch(input, target, voxel_weight, *options)
        self._add(tally_of(*_scoring.count(batch)))

    def _add(self, more: Tally) -> None:
        device = more["confusion"].device
        if device not in self._tallies:
            with torch.inference_mode(False):  # Otherwise it could only be updated in that mode.
                self._tallies[device] = {
                    name: torch.zeros(value.shape, dtype=value.dtype, device=value.device)
                    for name, value in more.items()
                }
        add_to(self._tallies[device], more)

    def compute(self, *, sync: bool = True, group: dist.ProcessGroup | None = None) -> Scores:
        """The scores of all batches so far. It waits for the GPU, and changes nothing.

        Args:
            sync: Under torch.distributed, include the batches of every rank, all of which must
                then make this call. Pass False for this rank's alone.
            group: The ranks to include, if not all.
        """
        tally = self._sum()
        if sync and dist.is_available() and dist.is_initialized():
            tally = self._sum_over_ranks(tally, group)
        self._raise_refusals()  # Last, or the other ranks would wait for this one for ever.
        return scores_of(tally, self.class_names)

    def reset(self) -> None:
        """Forgets all batches."""
        for tally in self._tallies.values():
            for value in tally.values():
                value.zero_()  # In place, because a CUDA graph may have captured an update.

    def state_dict(self) -> dict[str, Tensor]:
        """A copy, on the CPU, of what this rank has added up."""
        self._raise_refusals()
        return self._sum()

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Replaces what has been added up."""
        self._check_fit(state_dict, "state_dict")
        self.reset()
        self._add({name: value.detach().cpu() for name, value in state_dict.items()})

    def _empty(self) -> Tally:
        return empty_tally(self.num_classes, self.activation == "sigmoid")

    def _sum(self) -> Tally:
        total = self._empty()
        for tally in self._tallies.values():
            add_to(total, tally)
        return total

    def _sum_over_ranks(self, own: Tally, group: dist.ProcessGroup | None) -> Tally:
        # Unlike all_reduce, this finds the device that the backend needs on a rank without batches,
        # and survives meters that differ.
        tallies: list[Any] = [None] * dist.get_world_size(group)
        with torch.inference_mode(False):  # Gloo writes its results from another thread.
            dist.all_gather_object(tallies, own, group)
        total = self._empty()
        for rank, tally in enumerate(tallies):
            self._check_fit(tally, f"the meter of rank {rank}")
            add_to(total, tally)
        return total

    def _raise_refusals(self) -> None:
        if any(device.type == "cuda" for device in self._tallies):
            check_errors()

    def _check_fit(self, tally: Mapping[str, Tensor], source: str) -> None:
        expected = self._empty()
        if tally.keys() != expected.keys():
            raise ValueError(f"{source} has the keys {list(tally)}; expected {list(expected)}")
        for name, like in expected.items():
            value = tally[name]
            check.check_is_tensor(f"{name} of {source}", value)
            if value.shape != like.shape:
                raise ValueError(
                    f"{name} of {source} has shape {check.shape_text(value.shape)}, but {self!r} "
                    f"needs {check.shape_text(like.shape)}"
                )
            if value.dtype != like.dtype:
                raise TypeError(f"{name} of {source} must be {like.dtype}, not {value.dtype}")

    def __getstate__(self) -> dict[str, Any]:
        options = {name: value for name, value in vars(self).items() if name != "_tallies"}
        return {**options, "state_dict": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {name: value for name, value in state.items() if name != "state_dict"}
        vars(self).update(options, _tallies={})
        self.load_state_dict(state["state_dict"])

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.num_classes}, activation={self.activation!r}, "
            f"ignore_index={self.ignore_index}, input_kind={self.input_kind!r})"
        )
