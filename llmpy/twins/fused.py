"""Twins of kernels.py and of Llama's ops that call PyTorch's fused operators directly, with no autograd around them.

Each has the signature of the function of the same name there. A backward twin may overwrite its `dout`.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Scaling = tuple[float, ...]  # of RoPE, as in llama_variants.py
_aten = torch.ops.aten
_HALF = (torch.bfloat16, torch.float16)
_BACKENDS_LOCK = threading.RLock()  # PyTorch has one choice of attention backends for all threads
CPU_KEYS = 256  # keys in one call of the CPU's attention backward
CPU_DW_TILE = 1 << 20  # values of a bf16 weight gradient that a CPU computes at a time, so that they stay in the cache
CPU_LOGIT_ROWS = 64  # rows of half-precision logits that a CPU converts to fp32 at a time
CUDNN_TILE = 128  # cuDNN gets only multiples of this T. Its backward refuses 1, and has given NaN at other lengths


def cpu_wide(x: Tensor) -> Tensor:
    """In half precision, the CPU's LayerNorm also keeps its statistics and sums in half precision. CUDA uses fp32."""
    return x.float() if x.is_cpu and x.dtype in _HALF else x


def column_sums(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x.sum(0), added up in fp32. On a CPU, a bf16 x gives a bf16 result, because an fp32 result needs a copy of x."""
    return x.sum(0) if x.is_cpu and x.dtype == torch.bfloat16 else x.sum(0, dtype=dtype)


def encoder_backward(dout: Tensor, tokens: Tensor, dwte: Tensor, dwpe: Tensor) -> None:
    B, T = tokens.shape
    dout = dout.to(dwte.dtype)
    dwpe[:T] += dout.view(B, T, -1).sum(0)
    lookup_backward(dout, tokens, dwte)


def lookup_backward(dout: Tensor, tokens: Tensor, dwte: Tensor) -> None:
    """For CUDA. In a fixed order, index_add_ adds a token's rows one by one, which is slow for common tokens."""
    dout = dout.to(dwte.dtype)
    if torch.are_deterministic_algorithms_enabled():  # sorts by token and sums in parallel, into a new (Vp, C)
        dwte += _aten.embedding_dense_backward(dout, tokens.flatten(), len(dwte), -1, False)
    else:
        dwte.index_add_(0, tokens.flatten(), dout)


def layernorm_forward(x: Tensor, branch: Tensor | None, w: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if branch is not None:
        x = x + branch
    out, mean, rstd = torch.native_layer_norm(x, w.shape, cpu_wide(w), cpu_wide(b), 1e-5)
    return out, x, mean, rstd


def layernorm_backward(
    dout: Tensor, dresidual: Tensor | None, x: Tensor, mean: Tensor, rstd: Tensor, w: Tensor, dw: Tensor, db: Tensor
) -> Tensor:
    w = cpu_wide(w)  # also stands in for the bias, of which the operator reads only the shape
    backward = _aten.native_layer_norm_backward
    dx, dw_now, db_now = backward(cpu_wide(dout), cpu_wide(x), w.shape, mean, rstd, w, w, [True] * 3)
    dw += dw_now
    db += db_now
    return (dx if dresidual is None else dx.add_(dresidual)).to(x.dtype)


def suits_onednn(x: Tensor, w: Tensor, with_avx2: bool = False) -> bool:
    """Whether oneDNN should do this product. Timing could choose either way, and change a resumed run's bits.

    On AMD's cores oneDNN beats MKL, PyTorch's usual library: with AVX-512 on any large matrix, and with AVX2 only where
    the caller says so. On Intel's cores, MKL is about as fast forward, and faster backward.
    """
    if not (x.is_cpu and x.dtype == torch.float32 and (len(x) >= 32 or with_avx2) and w.numel() >= 1 << 19):
        return False
    if "Intel" in torch.cpu.get_capabilities().get("cpu_name", ""):
        return False
    wins = {"AVX512": True, "AVX2": with_avx2}.get(torch.backends.cpu.get_cpu_capability(), False)
    return wins and torch.backends.mkldnn.is_available() and w.is_contiguous()


def onednn_linear(x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    """x @ w.T + b"""
    return torch.ops.mkldnn._linear_pointwise(x, w, b, "none", [], "")


def matmul_forward(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
    if suits_onednn(x, w, with_avx2=len(x) < (512 if len(w) >= 2 * w.shape[1] else 32)):
        return onednn_linear(x, w, b)
    return x @ w.T if b is None else torch.addmm(b, x, w.T)


def matmul_backward(dout: Tensor, x: Tensor, w: Tensor, dw: Tensor, db: Tensor | None) -> Tensor:
    """Half precision is for CUDA only: cuBLAS multiplies the bf16 inputs and adds straight into the fp32 gradient."""
    if db is not None:
        db += dout.sum(0, dtype=db.dtype)
    if x.dtype != dw.dtype:
        _aten.addmm.dtype_out(dw, dout.T, x, dw.dtype, out=dw)
    else:
        dw.addmm_(dout.T, x)
    return input_gradient(dout, w)


def input_gradient(dout: Tensor, w: Tensor) -> Tensor:
    return onednn_linear(dout, w.T) if suits_onednn(dout, w) else dout @ w


def tiled_matmul_backward(dout: Tensor, x: Tensor, w: Tensor, dw: Tensor, db: Tensor | None) -> Tensor:
    """For bf16 on a CPU, whose matmul can only return bf16. Each tile of the product is added to the fp32 dw."""
    if db is not None:
        db += column_sums(dout, db.dtype)
    rows = max(CPU_DW_TILE // dw.shape[1] // 64, 1) * 64
    for dw_tile, dout_tile in zip(dw.split(rows), dout.T.split(rows)):
        dw_tile += dout_tile @ x
    return dout @ w


def head(x: Tensor, wte: Tensor, logits: Tensor) -> None:
    """For a CPU, in tiles: its usual matmul slows down on a very wide result, and oneDNN's cannot fill a buffer."""
    if suits_onednn(x, wte, with_avx2=len(x) < 32):
        columns = max(256, (1 << 20) // len(x))  # about 4 MB at a time
        for rows_of_wte, out in zip(wte.split(columns), logits.split(columns, 1)):
            out.copy_(onednn_linear(x, rows_of_wte))
        return
    columns = 256 * torch.get_num_threads() if len(x) >= 32 else len(wte)
    for rows_of_wte, out in zip(wte.split(columns), logits.split(columns, 1)):
        torch.mm(x, rows_of_wte.T, out=out)


def gelu_forward(x: Tensor) -> Tensor:
    if x.is_cpu and x.dtype not in _HALF:  # (1 + tanh u) / 2 is sigmoid(2u). A CPU's tanh is twice as slow
        scale = 2 * math.sqrt(2 / math.pi)
        return torch.addcmul(x.new_full((), scale), x, x, value=scale * 0.044715).mul_(x).sigmoid_().mul_(x)
    return _aten.gelu(x, approximate="tanh")


def gelu_backward(dout: Tensor, x: Tensor, db: Tensor) -> Tensor:
    dx = _aten.gelu_backward.grad_input(dout, x, approximate="tanh", grad_input=dout)
    db += column_sums(dx, db.dtype)
    return dx


def classifier(logits: Tensor, targets: Tensor, V: int) -> tuple[Tensor, Tensor]:
    """Two passes over the logits: one for the maximum, and a softmax in place."""
    if logits.is_cpu and logits.dtype in _HALF and len(logits) > CPU_LOGIT_ROWS:  # keeps the fp32 copy small
        tiles = zip(logits.split(CPU_LOGIT_ROWS), targets.split(CPU_LOGIT_ROWS))
        tile_losses, tile_hits = zip(*[classifier(*tile, V) for tile in tiles])
        return torch.cat(tile_losses), torch.cat(tile_hits)
    logits[:, V:].fill_(-math.inf)
    wide = logits.float() if logits.dtype in _HALF else logits
    rows = torch.arange(len(targets), device=targets.device)
    # amax is vectorised and argmax is not, so find the best group of 128 first, and then the best within it.
    groups = wide.unflatten(1, (-1, 128))
    top, group = groups.amax(2).max(1)
    guess = group * 128 + groups[rows, group].argmax(1)
    margin = top - wide[rows, targets]
    probs = torch.softmax(wide, 1, out=wide)
    losses = margin - probs[rows, guess].log()  # the target's own probability could have underflowed; the top's cannot
    probs[rows, targets] -= 1
    logits.copy_(probs)  # free when they are the same tensor
    return losses, guess == targets


def sum_of_squares(x: Tensor) -> Tensor:
    """In rows, because one long fp32 running sum loses the small terms."""
    return torch.linalg.vector_norm(x.view(-1, 128), dim=1).square_().sum()


def adamw(master: Tensor, weights: Any, grad: Tensor, m: Tensor, v: Tensor, n_decay: int, **hyper: Any) -> None:
    """The operator's own division would overwrite grad. So we divide, into a tile that stays in the cache."""
    t, divisor, skip = (hyper.pop(name).float() for name in ("t", "divisor", "skip"))
    size, weight_decay = 1 << 19 if grad.is_cpu else 1 << 22, hyper.pop("weight_decay")
    options = {"amsgrad": False, "maximize": False, "found_inf": skip, **hyper}
    tile = grad.new_empty(min(size, len(grad)))
    for start, stop, decay in (0, n_decay, weight_decay), (n_decay, len(master), 0.0):
        for first in range(start, stop, size):
            part = slice(first, min(first + size, stop))
            g = torch.div(grad[part], divisor, out=tile[: part.stop - first])
            torch._fused_adamw_([master[part]], [g], [m[part]], [v[part]], [], [t], weight_decay=decay, **options)
    if weights is not None:
        weights.copy_(master)


def _orthogonalized(x: Tensor) -> Tensor:
    """x: (matrices, rows, columns), no taller than wide, each of norm 1."""
    a, b, c = 3.4445, -4.7750, 2.0315
    if x.is_cpu and x.shape[2] >= 2 * x.shape[1]:
        # A round multiplies x by a square `factor`, and the next round's square is factor @ square @ factor. So several
        # rounds need the long side only once. Five together would magnify rounding too much, and so would TF32.
        for rounds in 3, 2:
            square, product = x @ x.mT, None
            for left in reversed(range(rounds)):
                factor = torch.baddbmm(square, square, square, beta=b, alpha=c)
                factor.diagonal(dim1=1, dim2=2).add_(a)
                product = factor if product is None else factor @ product
                if left:
                    square = factor @ square @ factor
            assert product is not None
            x = product @ x
        return x
    for _ in range(5):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=b, alpha=c), x, beta=a)
    return x


def muon(master: Tensor, weights: Tensor | None, grad: Tensor, m: Tensor, shapes: list[Any], **hyper: Any) -> None:
    """Matrices of one shape, once the tall ones are turned, go through the iteration as a batch."""
    g, skip, beta = grad / hyper["divisor"], hyper["skip"], hyper["beta"]
    torch.where(skip.bool(), m, g, out=g)  # so a skipped update leaves m as it is, and all that follows finite
    m.lerp_(g, 1 - beta)
    ahead, rate = g.lerp_(m, beta), hyper["lr"] * (1 - skip)
    master.mul_(1 - rate * hyper["weight_decay"])
    half = weights is not None and weights.dtype == torch.bfloat16 and not weights.is_cpu  # as in PyTorch's Muon

    batches: dict[tuple[int, ...], list[tuple[Tensor, Tensor, float]]] = {}
    sizes = [math.prod(shape) for shape in shapes]
    for (*_, rows, columns), w, direction in zip(shapes, master.split(sizes), ahead.split(sizes)):
        w, direction = w.view(-1, rows, columns), direction.view(-1, rows, columns)
        if rows > columns:
            w, direction = w.mT, direction.mT
        batches.setdefault(w.shape[1:], []).append((w, direction, math.sqrt(max(1, rows / columns))))
    for batch in batches.values():
        x = torch.cat([direction for _, direction, _ in batch])
        x /= torch.linalg.vector_norm(x, dim=2, keepdim=True).norm(dim=1, keepdim=True).clamp_(min=1e-7)
        x = _orthogonalized(x.bfloat16() if half else x)
        for (w, _, scale), change in zip(batch, x.split([len(w) for w, *_ in batch])):
            w.addcmul_(change, rate, value=-scale)
    if weights is not None:
        weights.copy_(master)


def rmsnorm_forward(x: Tensor, branch: Tensor | None, w: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    if branch is not None:
        x = x + branch
    length = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    rrms = length.square_().div_(x.shape[1]).add_(eps).rsqrt_()
    return (x * rrms).mul_(w).to(x.dtype), x, rrms


def rmsnorm_backward(dout: Tensor, dresidual: Tensor | None, x: Tensor, rrms: Tensor, w: Tensor, dw: Tensor) -> Tensor:
    """With g = dout * rrms, dw is the sum of g * x, and dx is g * w less a multiple of x."""
    g, w = dout * rrms, w.to(rrms.dtype)
    product = g * x
    dw += product.sum(0)
    multiple = (product @ w)[:, None].mul_(rrms.square()).div_(-x.shape[1])
    dx = g.mul_(w) if dresidual is None else torch.addcmul(dresidual, g, w, out=g)
    return dx.addcmul_(x, multiple).to(x.dtype)


@lru_cache(2)
def cos_sin(
    start: int, T: int, hs: int, base: float, scaling: Scaling, dtype: torch.dtype, where: torch.device
) -> list[Tensor]:
    """Each is (T, 1, hs / 2). All the blocks use the same ones."""
    wide = torch.promote_types(dtype, torch.float32)
    i, t = (torch.arange(*ends, dtype=wide, device=where) for ends in ((0, hs // 2), (start, start + T)))
    speed = 1 / base ** (2 * i / hs)
    angle = t.view(T, 1, 1) * (speed / slowdown(speed, scaling) if scaling else speed)
    return [angle.cos().to(dtype), angle.sin().to(dtype)]


def slowdown(speed: Tensor, scaling: Scaling) -> Tensor:
    """What scaled RoPE divides each speed by."""
    factor, low, high, context = scaling
    kept = ((speed * context / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    return 1 / (kept + (1 - kept) / factor)


def _rotate(x: Tensor, B: int, hs: int, base: float, start: int, direction: int, scaling: Scaling = ()) -> Tensor:
    cos, sin = cos_sin(start, len(x) // B, hs, base, scaling, x.dtype, x.device)
    return rotate_by(x, B, cos, sin, direction)


def rotate_by(x: Tensor, B: int, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    pairs = x.reshape(B, len(x) // B, -1, 2, cos.shape[2])
    out = (pairs * cos[:, None]).contiguous()
    out[:, :, :, 0].addcmul_(pairs[:, :, :, 1], sin, value=-direction)
    out[:, :, :, 1].addcmul_(pairs[:, :, :, 0], sin, value=direction)
    return out.view(x.shape)


def rope_forward(x: Tensor, B: int, hs: int, base: float, start: int = 0) -> Tensor:
    return _rotate(x, B, hs, base, start, 1)


def rope_backward(dout: Tensor, B: int, hs: int, base: float) -> Tensor:
    return _rotate(dout, B, hs, base, 0, -1)


def scaled_rope_forward(x: Tensor, B: int, hs: int, base: float, scaling: Scaling, start: int = 0) -> Tensor:
    return _rotate(x, B, hs, base, start, 1, scaling)


def scaled_rope_backward(dout: Tensor, B: int, hs: int, base: float, scaling: Scaling) -> Tensor:
    return _rotate(dout, B, hs, base, 0, -1, scaling)


def swiglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate).mul_(up)


def swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    dgate = dout * up
    torch.ops.aten.silu_backward.grad_input(dgate, gate, grad_input=dgate)
    return dgate, torch.nn.functional.silu(gate).mul_(dout)


# Attention. Each operator pads lse differently, and returns extra values that its backward needs. The step gets lse in
# the form of kernels.py, and the extra values are attached to that tensor, as its attribute `_for_backward`.

_Operators = tuple[Callable[..., Any], Callable[..., Any]]  # a forward and its backward, on (B, heads, T, hs)


def _heads(x: Tensor, B: int, count: int) -> Tensor:
    """(N, count * hs) -> (B, count, T, hs). The operators read such a strided view, if its last stride is 1."""
    return x.contiguous().view(B, len(x) // B, count, -1).transpose(1, 2)


def _rows(x: Tensor) -> Tensor:
    """(B, count, T, hs) -> (N, count * hs). The operators lay out their results so that this copies nothing."""
    return x.transpose(1, 2).contiguous().flatten(2).flatten(0, 1)


def _attention(usual: _Operators, cudnn: _Operators | None = None) -> dict[str, Callable[..., Any]]:
    """The twins of attention and of Llama's grouped_attention, by name. `cudnn` gets the calls that suit it."""

    def forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        T, operators = q.shape[2], usual
        if cudnn and T % CUDNN_TILE == 0 and torch.backends.cuda.cudnn_sdp_enabled():
            operators = cudnn
        out, padded, *rest = operators[0](q, k, v)
        lse = padded.flatten(2)[:, :, :T, None]
        vars(lse)["_for_backward"] = operators[1], padded, *rest
        return _rows(out), lse

    def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        if "_for_backward" not in vars(lse):  # a copy, or from another kernel: compute the extra values again
            lse = forward(q, k, v)[1].copy_(lse)
        operator, *saved = vars(lse)["_for_backward"]
        B, NH = q.shape[:2]
        return operator(_heads(dout, B, NH), q, k, v, _heads(out, B, NH), *saved)[:3]

    def attention_forward(qkv: Tensor, B: int, NH: int) -> tuple[Tensor, Tensor]:
        return forward(*_heads(qkv, B, 3 * NH).chunk(3, dim=1))

    def attention_backward(dout: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, B: int, NH: int) -> Tensor:
        q, k, v = _heads(qkv, B, 3 * NH).chunk(3, dim=1)
        return torch.cat([g.transpose(1, 2) for g in backward(dout, q, k, v, out, lse)], dim=2).reshape(qkv.shape)

    def grouped_attention_forward(q: Tensor, k: Tensor, v: Tensor, B: int, NH: int, NKV: int, _: Any) -> Any:
        return forward(_heads(q, B, NH), _heads(k, B, NKV), _heads(v, B, NKV))

    def grouped_attention_backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Any:
        out, lse, B, NH, NKV, _ = others
        return tuple(map(_rows, backward(dout, _heads(q, B, NH), _heads(k, B, NKV), _heads(v, B, NKV), out, lse)))

    twins: Any = attention_forward, attention_backward, grouped_attention_forward, grouped_attention_backward
    return {twin.__name__: twin for twin in twins}


# In the calls below 0.0 is the dropout, and the True that follows it means causal.


def _cpu_flash_backward(do: Tensor, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """The operator takes keys 512 at a time, masked or not. So hand it fewer, with only the queries that see them.

    It runs in fp32: in half precision, each of its many small matmuls has a high fixed cost.
    """
    if q.dtype in _HALF:
        grads = _cpu_flash_backward(do.float(), q.float(), k.float(), v.float(), o.float(), lse)
        return tuple(grad.to(q.dtype) for grad in grads)
    backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
    if k.shape[2] <= CPU_KEYS:
        return backward(do, q, k, v, o, lse, 0.0, True)
    dq, dk, dv = torch.zeros_like(q), torch.empty_like(k), torch.empty_like(v)
    for first in range(0, k.shape[2], CPU_KEYS):
        keys = slice(first, first + CPU_KEYS)
        do_, q_, o_, lse_ = (x[:, :, first:] for x in (do, q, o, lse))
        dq_, dk[:, :, keys], dv[:, :, keys] = backward(do_, q_, k[:, :, keys], v[:, :, keys], o_, lse_, 0.0, True)
        dq[:, :, first:] += dq_
    return dq, dk, dv


_flash = (
    lambda q, k, v: _aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[:8],
    lambda do, q, k, v, o, lse, cq, ck, mq, mk, rng, unused: _aten._scaled_dot_product_flash_attention_backward(
        do, q, k, v, o, lse, cq, ck, mq, mk, 0.0, True, rng, unused
    ),
)
_cudnn = (
    lambda q, k, v: _aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[:8],
    lambda do, q, k, v, o, lse, cq, ck, mq, mk, seed, offset: _aten._scaled_dot_product_cudnn_attention_backward(
        do, q, k, v, o, lse, seed, offset, None, cq, ck, mq, mk, 0.0, True
    ),
)
_efficient = (
    lambda q, k, v: _aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, True),
    lambda do, q, k, v, o, lse, seed, offset: _aten._scaled_dot_product_efficient_attention_backward(
        do, q, k, v, None, o, lse, seed, offset, 0.0, [True, True, True, False], True
    ),
)
_cpu_flash = partial(_aten._scaled_dot_product_flash_attention_for_cpu, is_causal=True), _cpu_flash_backward

ATTENTION = {
    "flash (CPU)": _attention(_cpu_flash),
    "flash": _attention(_flash),
    "cuDNN": _attention(_flash, _cudnn),
    "efficient": _attention(_efficient),
}


@contextmanager
def without_cudnn() -> Iterator[None]:
    """For work whose lengths keep changing: cuDNN builds a plan for each new shape, which takes about 0.4 s."""
    with _BACKENDS_LOCK, sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield
