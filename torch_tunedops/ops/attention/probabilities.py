"""The matrix that `return_attn_probs` gives under dropout. It is for tests, and writes out every weight."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from torch_tunedops.ops.attention import reference
from torch_tunedops.ops.attention.arguments import AttentionArgs

Tensor = torch.Tensor

_PADDING = 128


def signed_probabilities(call: AttentionArgs) -> Tensor:
    """Return (sequences, heads, queries, keys), with the dropped weights negated and both lengths padded."""
    query, key = call[:2]
    packed = call.query_starts is not None
    lengths = (call.longest_query, call.longest_key) if packed else (query.shape[2], key.shape[2])
    rows, columns = ((length + _PADDING - 1) // _PADDING * _PADDING for length in lengths)
    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        # Where each key's value marks its place in its sequence, the output is the weights.
        places = torch.arange(key.shape[2], device=key.device)
        if call.key_starts is not None:
            places = places - call.key_starts[torch.searchsorted(call.key_starts, places, right=True) - 1]
        marks = (places[:, None] == torch.arange(columns, device=key.device)).to(key.dtype)
        call = call._replace(value=marks.expand(*key.shape[:3], columns))
        weights, kept = reference.attend(call._replace(dropout_p=0.0))[0], reference.attend(call)[0] != 0
        signed = weights.where(kept | (weights == 0), -weights).to(query.dtype)
    if call.query_starts is None:
        return F.pad(signed, (0, 0, 0, rows - query.shape[2]))
    tokens = call.query_starts[:-1, None] + torch.arange(rows, device=query.device)
    tokens = tokens.where(tokens < call.query_starts[1:, None], query.shape[2]).clamp(0, query.shape[2])
    return F.pad(signed[0], (0, 0, 0, 1))[:, tokens].transpose(0, 1).contiguous()
