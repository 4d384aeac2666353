"""Turns packed rows into the arguments of a causal language model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from recordfeed._errors import Error

IGNORED_LABEL = -100


def causal_lm(
    batch: Mapping[str, Any], tokens: str = "input_ids", train_on: int | Iterable[int] | None = None
) -> dict[str, Any]:
    """Return a model's keyword arguments, with which no document attends to another in its row.

    `tokens` names the packed feature. Given `train_on`, which lists part numbers of that feature's
    `join`, only those parts have labels: `train_on=[2]` trains on the reply and not the prompt.
    """
    # A feature that was packed to a length of its own has segments of its own.
    prefix = f"{tokens}_" if f"{tokens}_segment_ids" in batch else ""
    segments = _rows(batch, f"{prefix}segment_ids", "give the stream the option `pack`")
    positions = _rows(batch, f"{prefix}positions", "give the stream the option `pack`")
    input_ids = _rows(batch, tokens, "name the packed feature in `tokens`")

    # The model predicts each label from the token before it, which for a document's first token
    # belongs to another document.
    has_label = (segments > 0) & (positions > 0)
    if train_on is not None:
        parts = _rows(batch, f"{tokens}_part", "`train_on` needs a feature with `join`")
        wanted = [train_on] if isinstance(train_on, int) else list(train_on)
        if not wanted or not all(isinstance(part, int) and part > 0 for part in wanted):
            message = f"train_on lists part numbers, which count from 1, not {train_on!r}"
            raise Error(message, "invalid_argument")
        has_label &= torch.isin(parts, parts.new_tensor(wanted))
    if "_valid" in batch:
        has_label &= torch.as_tensor(batch["_valid"])[:, None]

    # Most attention kernels find the documents from `position_ids`, but only when there is neither
    # a cache nor an attention mask. FlashAttention does so only in a batch of one row, so it is
    # also told where each document starts in the rows laid end to end.
    starts = (positions.flatten() == 0).nonzero()[:, 0]
    bounds = torch.cat([starts, starts.new_tensor([positions.numel()])]).int()
    longest = int(bounds.diff().max()) if len(starts) else 0
    return {
        "input_ids": input_ids,
        "position_ids": positions,
        "labels": input_ids.where(has_label, IGNORED_LABEL),
        "use_cache": False,
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _rows(batch: Mapping[str, Any], name: str, advice: str) -> torch.Tensor:
    if name not in batch:
        message = f"the batch has no {name!r}, only {', '.join(batch)}; {advice}"
        raise Error(message, "invalid_argument")
    return torch.as_tensor(batch[name]).long()
