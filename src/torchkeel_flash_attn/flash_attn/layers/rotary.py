"""Rotary position embeddings."""

import torch
from torch import Tensor

from ..ops.triton.rotary import apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    along = -1 if interleaved else -2
    a, b = torch.unflatten(x, -1, (-1, 2) if interleaved else (2, -1)).unbind(along)
    return torch.stack([-b, a], along).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """`cos` and `sin` have a row for each token, and may have a batch."""
    cos, sin = (
        (t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1)).unsqueeze(-2)
        for t in (cos, sin)
    )
    turning, rest = x.tensor_split([cos.shape[-1]], -1)
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, rest], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def _writable(packed: Tensor) -> Tensor:
    """A leaf that needs a gradient is left as it is, and its result is a new tensor."""
    base = packed if packed._base is None else packed._base
    return packed.clone() if base.requires_grad and base.is_leaf else packed


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Of `[batch, length, 3, heads, size]`, or with `num_heads_q` of all heads side by side."""
    qkv = _writable(qkv)
    if qkv.dim() == 5:
        q, k = qkv[:, :, 0], qkv[:, :, 1]
    elif num_heads_q is None:
        raise ValueError("a qkv of four dimensions needs num_heads_q.")
    else:
        q, k = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q : (qkv.shape[2] + num_heads_q) // 2]
    apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    of_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(k, *of_k, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    kv = _writable(kv)
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """With `scale_base`, XPos. Dependants read its tables, and override how they are made."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base, self.pos_idx_in_fp32 = scale_base, pos_idx_in_fp32
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = (self._exponents(device) + 0.4) / 1.4
        self.register_buffer("scale", None if scale_base is None else decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _exponents(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        frequencies: Tensor = 1 / self.base ** self._exponents(device)
        return frequencies

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        old = self._cos_cached
        fits = old is not None and (old.device, old.dtype) == (device, dtype)
        if (
            old is not None
            and fits
            and seqlen <= self._seq_len_cached
            and not (self.training and old.is_inference())
        ):
            return
        self._seq_len_cached = seqlen
        places = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        # A model in 16 bits has rounded the buffer.
        is_exact = self.inv_freq.dtype == torch.float32
        angles = places * (self.inv_freq if is_exact else self._compute_inv_freq(device))
        tables = angles.cos(), angles.sin()
        gain: Tensor | float = 1.0
        if self.scale is not None and self.scale_base is not None:
            gain = self.scale.to(device) ** ((places - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = ((t / gain).to(dtype=dtype) for t in tables)
        self._cos_cached, self._sin_cached = ((t * gain).to(dtype=dtype) for t in tables)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates in place. With `kv`, the first argument is `q`, and both are returned."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin, cos_k, sin_k = (
            self._cos_cached,
            self._sin_cached,
            self._cos_k_cached,
            self._sin_k_cached,
        )
        if cos is None or sin is None:
            raise ValueError("with a tensor for seqlen_offset, the first call needs max_seqlen.")
        how = self.interleaved, seqlen_offset
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, *how, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(
            kv, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, *how
        )
