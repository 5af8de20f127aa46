"""Trains GPT-2 with a hand-written backward pass. Run `torchrun train_gpt2.py`; `--help` lists the flags.

Read from the top: GPT-2's definition, the forward pass, the loss, the backward pass, the update, one step, the loop.
The sections after those can wait. The maths of each call, and the notation (B, T, C, N, ...), are in kernels.py.

Only the command line needs the llmpy folder. With kernels.py, dist.py and profile_utils.py, this file trains by itself:

    model = new_model(Config(L=2, NH=2, C=32, V=100))
    batch = torch.randint(100, (4, 17))  # 4 sequences of 16 tokens, each with the token that follows
    loss, accuracy, norm = train_step(model, [batch], lr=1e-2)
"""

import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Final, Literal

import torch
from torch import Tensor

from dist import Device, Done, Ranks, UserError, fixed_order, join, stop_requests
from kernels import Kernels
from profile_utils import Clock, Metrics, Profiler, Record

# ---------------------------------------------------------------------------------------------------------------------
# GPT-2: its shape and its initial weights

GPT2_VOCAB = 50257
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Config:
    """A model's shape. The command line takes it from --model and the tokenizer, and not from these defaults."""

    L: int  # blocks
    NH: int  # heads
    C: int  # channels
    V: int = GPT2_VOCAB  # tokens in the vocabulary
    maxT: int = 1024  # the context: the longest sequence

    @property
    def Vp(self) -> int:
        """V, padded to a multiple of 128, on which matmuls run faster."""
        return math.ceil(self.V / 128) * 128

    @property
    def outer(self) -> int:
        """The index of the table of weights outside the blocks. The blocks' tables have the indices 0 to L-1."""
        return self.L

    @property
    def arch(self) -> "Architecture":
        """The functions that define the model. Llama has a Config of its own, which returns other functions."""
        return Architecture()

    def __str__(self) -> str:
        return f"{self.L} layers, {self.NH} heads, {self.C} channels, vocabulary {self.V}, context {self.maxT}"


def parameter_shapes(config: Config) -> list[Shapes]:
    """A table of weights for each of the L blocks, and then the outer table, for the weights outside the blocks.

    The names are llm.c's: w is a weight and b a bias. A matrix is (out, in), and only matrices get weight decay.
    Add a tensor anywhere, and it is initialised, trained and saved with the rest.
    """
    C = config.C
    block: Shapes = {"qkvw": (3 * C, C), "attprojw": (C, C), "fcw": (4 * C, C), "fcprojw": (C, 4 * C)}
    block |= {"qkvb": (3 * C,), "attprojb": (C,), "fcb": (4 * C,), "fcprojb": (C,)}
    block |= {"ln1w": (C,), "ln1b": (C,), "ln2w": (C,), "ln2b": (C,)}
    # The embeddings of tokens and of positions, and the final LayerNorm
    outer: Shapes = {"wte": (config.Vp, C), "wpe": (config.maxT, C), "lnfw": (C,), "lnfb": (C,)}
    return [block] * config.L + [outer]


def initialize(config: Config, seed: int, l: int, w: dict[str, Tensor]) -> None:
    """Fills the tensors of table l, which arrive as zeros, by their names and shapes. Biases stay zero."""
    generator = torch.Generator().manual_seed(seed * 1009 + l)  # so that neither tables nor seeds share numbers
    for name, tensor in w.items():
        if tensor.dim() < 2:
            if name.endswith("w"):  # a scale, such as LayerNorm's
                tensor.fill_(1)
        elif name.endswith("projw"):  # 2L of these add to the residual stream, so each starts smaller
            tensor.normal_(std=0.02 / math.sqrt(2 * config.L), generator=generator)
        elif name == "wte":  # its padding stays zero
            tensor[: config.V].normal_(std=0.02, generator=generator)
        else:
            tensor.normal_(std=0.02, generator=generator)


# ---------------------------------------------------------------------------------------------------------------------
# GPT-2: the embedding, L blocks and a final norm. Each backward function is under its forward function.
# `k` holds the functions of kernels.py, `w` a table's weights, `dw` their gradients, and `s` the saved activations.
#
# In a block, attention and the MLP each add their output to the residual stream, a running sum for each token:
#
#     x2 = x1 + attention(LayerNorm(x1))          the next block's x1 = x2 + MLP(LayerNorm(x2))
#
# To save a pass over memory, each sum is done by the LayerNorm that follows it, which gets both terms: x and branch.


class Tensors:
    """Tensors by name: w.qkvw and dw.qkvw, named by parameter_shapes; s.qkv, named by block_forward."""

    def __init__(self, **tensors: Tensor) -> None:
        self.__dict__.update(tensors)

    def __setattr__(self, name: str, tensor: Tensor) -> None:  # tells mypy that any name may be assigned
        self.__dict__[name] = tensor

    def __getattr__(self, name: str) -> Tensor:  # Python calls this only for a missing name
        raise AttributeError(f"there is no {name} among {self}")

    def __repr__(self) -> str:
        return f"Tensors({', '.join(self.__dict__)})"


def embedding_forward(k: Kernels, tokens: Tensor, w: Tensors, start: int) -> Tensor:
    """tokens: (B, T), the first at position `start`. Returns the start of the residual stream, (N, C)."""
    return k.encoder_forward(tokens, w.wte, w.wpe[start:])


def embedding_backward(k: Kernels, dout: Tensor, tokens: Tensor, dw: Tensors) -> None:
    k.encoder_backward(dout, tokens, dw.wte, dw.wpe)


def block_forward(k: Kernels, x: Tensor, branch: Tensor | None, w: Tensors, B: int, NH: int) -> tuple[Tensor, Tensors]:
    """Returns the MLP's output, and the activations s. The block's result is s.x2 + that output.

    mean, rstd and lse are a few statistics for each row, which save the backward pass some work.
    """
    s = Tensors()
    s.ln1, s.x1, s.mean1, s.rstd1 = k.layernorm_forward(x, branch, w.ln1w, w.ln1b)  # (N, C)
    s.qkv = k.matmul_forward(s.ln1, w.qkvw, w.qkvb)  # (N, 3C)
    s.att, s.lse = k.attention_forward(s.qkv, B, NH)  # (N, C)
    attproj = k.matmul_forward(s.att, w.attprojw, w.attprojb)  # (N, C)
    s.ln2, s.x2, s.mean2, s.rstd2 = k.layernorm_forward(s.x1, attproj, w.ln2w, w.ln2b)  # (N, C)
    s.fch = k.matmul_forward(s.ln2, w.fcw, w.fcb)  # (N, 4C)
    s.gelu = k.gelu_forward(s.fch)  # (N, 4C)
    return k.matmul_forward(s.gelu, w.fcprojw, w.fcprojb), s  # (N, C)


def block_backward(k: Kernels, dout: Tensor, s: Tensors, w: Tensors, dw: Tensors, B: int, NH: int) -> Tensor:
    """The same eight calls, last to first. A sum hands its gradient to both terms, so dout and dx2 are used twice."""
    dgelu = k.matmul_backward(dout, s.gelu, w.fcprojw, dw.fcprojw, dw.fcprojb)
    dfch = k.gelu_backward(dgelu, s.fch, dw.fcb)  # it also sums the gradient of fcb, so the next call need not
    dln2 = k.matmul_backward(dfch, s.ln2, w.fcw, dw.fcw, None)
    dx2 = k.layernorm_backward(dln2, dout, s.x2, s.mean2, s.rstd2, w.ln2w, dw.ln2w, dw.ln2b)
    datt = k.matmul_backward(dx2, s.att, w.attprojw, dw.attprojw, dw.attprojb)
    dqkv = k.attention_backward(datt, s.qkv, s.att, s.lse, B, NH)
    dln1 = k.matmul_backward(dqkv, s.ln1, w.qkvw, dw.qkvw, dw.qkvb)
    return k.layernorm_backward(dln1, dx2, s.x1, s.mean1, s.rstd1, w.ln1w, dw.ln1w, dw.ln1b)


def final_norm_forward(k: Kernels, x: Tensor, branch: Tensor | None, w: Tensors) -> tuple[Tensor, Tensors]:
    """Returns the final LayerNorm's output, lnf, (N, C), and the activations s. The logits are computed from lnf."""
    s = Tensors()
    lnf, s.x, s.mean, s.rstd = k.layernorm_forward(x, branch, w.lnfw, w.lnfb)
    return lnf, s


def final_norm_backward(k: Kernels, dout: Tensor, s: Tensors, w: Tensors, dw: Tensors) -> Tensor:
    return k.layernorm_backward(dout, None, s.x, s.mean, s.rstd, w.lnfw, dw.lnfw, dw.lnfb)


def head_matrix(w: Tensors) -> Tensor:
    """The matrix that turns lnf into logits. GPT-2 uses its token embeddings again. Given dw, this returns dwte."""
    return w.wte


def drop_activations(s: Tensors, recompute: int) -> Tensors:
    """Saves memory. At `recompute` 0, 1, 2 or 3, a block keeps about 16C, 12C, 10C or C values for each token."""
    if recompute == 3:
        return Tensors(x1=s.x1)
    if recompute == 2:
        del s.ln1, s.ln2
    if recompute >= 1:
        del s.gelu
    return s


def restore_activations(k: Kernels, s: Tensors, w: Tensors, B: int, NH: int, recompute: int) -> Tensors:
    """Computes the dropped activations again. These calls must repeat those of block_forward."""
    if recompute == 3:
        _, s = block_forward(k, s.x1, None, w, B, NH)
        return s
    if recompute == 2:
        s.ln1, *_ = k.layernorm_forward(s.x1, None, w.ln1w, w.ln1b)
        s.ln2, *_ = k.layernorm_forward(s.x2, None, w.ln2w, w.ln2b)
    if recompute >= 1:
        s.gelu = k.gelu_forward(s.fch)
    return s


class Architecture:
    """The trainer's `arch`: the functions above, gathered in one object so that another file can replace some."""

    def __init__(self) -> None:
        self.parameter_shapes, self.initialize, self.head_matrix = parameter_shapes, initialize, head_matrix
        self.embedding_forward, self.embedding_backward = embedding_forward, embedding_backward
        self.block_forward, self.block_backward = block_forward, block_backward
        self.final_norm_forward, self.final_norm_backward = final_norm_forward, final_norm_backward
        self.drop_activations, self.restore_activations = drop_activations, restore_activations
        self.new_kernels: dict[str, object] = {}  # functions to add to `k`. GPT-2 needs only those of kernels.py


# ---------------------------------------------------------------------------------------------------------------------
# The forward pass, the loss and the backward pass
#
# The store keeps each table's weights in one flat buffer, called a chunk. `store.fetch(l, ...)` returns chunk l, whose
# `w` and `dw` are the weights and gradients by name. A rank is one process of the job, with one GPU (see dist.py).
# A first reading can skip `store.release`, `clock.mark`, the asserts, and the branches that lead to later sections.

Batch = Tensor | tuple[Tensor, Tensor]  # token ids, (B, T + 1); or the ids and a mask, which masked_loss explains
MASK_DTYPES = torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64


@dataclass
class Model:
    config: Config
    store: Final["Store"]  # weights, gradients and Adam's moments. The class is under "Storage", below
    k: Kernels  # the functions of kernels.py, or faster versions of them, called twins
    ranks: Ranks  # this process's device, and its connection to the other ranks
    clock: Clock  # times the phases of a step
    t: Tensor  # the number of updates so far
    loss_chunk: int  # rows of logits that exist at a time; 0 for all. It has nothing to do with the store's chunks
    recompute: int  # 0 to 3: how much the backward pass computes again, to save memory
    muon_lr_factor: float = field(default=8, kw_only=True)  # Muon's learning rate, as a multiple of AdamW's


def forward(model: Model, tokens: Tensor, saved: list[Tensors] | None = None, start: int = 0) -> Tensor:
    """tokens: (B, T). Returns lnf, (N, C). If `saved` is given, it receives what the backward pass will need."""
    k, arch, store, config = model.k, model.config.arch, model.store, model.config
    B = len(tokens)
    model.clock.mark("forward")
    outer = store.fetch(config.outer, "forward")
    x = arch.embedding_forward(k, tokens, outer.w, start)
    branch = None  # nothing has been added to the residual stream yet

    for l in range(config.L):
        model.clock.mark("forward", l)
        chunk = store.fetch(l, "forward")
        branch, s = arch.block_forward(k, x, branch, chunk.w, B, config.NH)
        store.release(l)
        x = s.x2
        if saved is not None:
            saved.append(arch.drop_activations(s, model.recompute))
        del s  # frees the unsaved activations before the next block allocates its own

    lnf, s = arch.final_norm_forward(k, x, branch, outer.w)
    if saved is not None:
        saved.append(s)
    return lnf


def chunked_loss(
    model: Model, x: Tensor, targets: Tensor, dx: Tensor | None = None, row_weights: Tensor | None = None
) -> Tensor:
    """x: (N, C); targets: (B, T). Returns (2, N): each token's loss, and its hit: 1 if the model guessed it.

    The head turns x into logits. Given `dx`, this fills it with the gradient of x.
    All the logits at once, (N, Vp), would be the largest tensor of the step. But a row's gradient depends on that row
    alone. So a tile of n_rows rows goes forward and straight back, and the next tile reuses the same buffer.
    """
    k, config, N = model.k, model.config, len(x)
    model.clock.mark("loss")
    outer = model.store.fetch(config.outer, "forward" if dx is None else "backward")
    w_head = config.arch.head_matrix(outer.w)
    targets = targets.flatten()
    n_rows = min(model.loss_chunk, N) if model.loss_chunk else N
    buffer = x.new_empty(n_rows, config.Vp)
    scores = x.new_empty(2, N, dtype=model.store.wide)  # at least 32-bit floats, even if the model uses 16
    losses, hits = scores

    for first in range(0, N, n_rows):
        end = min(first + n_rows, N)
        logits = buffer[: end - first]
        k.head(x[first:end], w_head, logits)
        losses[first:end], hits[first:end] = k.classifier(logits, targets[first:end], config.V)
        if dx is not None:
            dlogits = logits  # the classifier has written their gradient over them
            if row_weights is not None:  # see masked_loss
                dlogits *= row_weights[first:end, None]
            dw_head = config.arch.head_matrix(outer.dw)
            dx[first:end] = k.matmul_backward(dlogits, x[first:end], w_head, dw_head, None)
    return scores


def backward(model: Model, dx: Tensor, tokens: Tensor, saved: list[Tensors], reduce: bool) -> None:
    """From dx, the gradient of lnf, to the gradient of every weight.

    With `reduce`, the ranks start to sum each chunk's gradient (an all-reduce) as soon as that gradient is complete.
    """
    arch, outer = model.config.arch, model.store.fetch(model.config.outer, "backward")
    assert outer.grad is not None
    if reduce and model.ranks.splits_embedding(dx.nbytes, outer.grad.nbytes):  # never on one rank
        return backward_with_split_embedding(model, dx, tokens, saved)  # the same gradients, with less waiting

    dx = arch.final_norm_backward(model.k, dx, saved.pop(), outer.w, outer.dw)
    for l in reversed(range(model.config.L)):
        dx = backward_and_reduce_block(model, l, dx, saved.pop(), len(tokens), reduce)
    model.clock.mark("backward")
    arch.embedding_backward(model.k, dx, tokens, outer.dw)
    if reduce:
        model.ranks.reduce(outer.grad)


def backward_and_reduce_block(model: Model, l: int, dx: Tensor, s: Tensors, B: int, reduce: bool) -> Tensor:
    k, arch, NH = model.k, model.config.arch, model.config.NH
    model.clock.mark("backward", l)
    chunk = model.store.fetch(l, "backward")
    assert chunk.grad is not None
    s = arch.restore_activations(k, s, chunk.w, B, NH, model.recompute)
    dx = arch.block_backward(k, dx, s, chunk.w, chunk.dw, B, NH)
    done = model.ranks.reduce(chunk.grad) if reduce else None  # the all-reduce runs while block l-1 computes
    model.store.release(l, after=done)
    return dx


def forward_backward(model: Model, batch: Batch, reduce: bool = False) -> Tensor:
    """One micro-batch, (B, T + 1). Adds the gradient of its summed loss to the store; returns (that loss, hits)."""
    model.clock.mark("data")
    tokens, targets, mask = _tokens_and_targets(model, batch)
    saved: list[Tensors] = []
    lnf = forward(model, tokens, saved)
    dlnf = lnf  # to save memory, chunked_loss writes each row's gradient over that row, after its last use
    scores = chunked_loss(model, lnf, targets, dlnf) if mask is None else masked_loss(model, lnf, targets, mask, dlnf)
    backward(model, dlnf, tokens, saved, reduce)
    return scores.sum(1)


def token_losses(model: Model, batch: Batch) -> Tensor:
    """batch: (B, T + 1). Returns the loss at each position, (B, T), and changes nothing."""
    tokens, targets, mask = _tokens_and_targets(model, batch)
    lnf = forward(model, tokens)
    losses, _ = chunked_loss(model, lnf, targets) if mask is None else masked_loss(model, lnf, targets, mask)
    return losses.view(targets.shape)


def _tokens_and_targets(model: Model, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns two (B, T) views of the batch on the device, and any mask. Each token's target is the next token."""
    batch, mask = (batch, None) if isinstance(batch, Tensor) else batch
    V, maxT = model.config.V, model.config.maxT
    if batch.dim() != 2 or not 2 <= batch.shape[1] <= maxT + 1 or batch.dtype not in (torch.int64, torch.int32):
        found = f"{batch.dtype} {tuple(batch.shape)}"
        raise UserError(f"a batch is {found}; give int64 (B, T + 1) with T from 1 to {maxT}, in a list for train_step")
    if batch.is_cpu and (batch.min() < 0 or batch.max() >= V):  # checking a batch on a GPU would mean waiting for it
        wrong = batch.min() if batch.min() < 0 else batch.max()
        raise UserError(f"token id {wrong} is outside the vocabulary; give 0 to {V - 1}")
    if mask is not None and not (mask.shape == batch[:, 1:].shape and mask.dtype in MASK_DTYPES and mask.is_cpu):
        found = f"{mask.dtype} {tuple(mask.shape)} on {mask.device}"
        raise UserError(f"a mask is {found}; give a bool or float tensor, (B, T), on the CPU")
    batch = model.store.device.upload(batch)
    return batch[:, :-1], batch[:, 1:], mask


# ---------------------------------------------------------------------------------------------------------------------
# The update, and one step

# The flags take their defaults from this file. Where a default here means "off", as a weight decay of 0 does, a recipe
# for the model may turn it on. A run prints those choices as "chosen".
WEIGHT_DECAY, GRAD_CLIP, BETA2 = 0, 1, 0.95


def update(model: Model, norm: Tensor, n_tokens: int | Tensor, grad_clip: float, **hyper: float) -> None:
    """AdamW on every chunk; `hyper` is its lr, weight_decay, beta1, beta2 and eps. A grad_clip of 0 clips nothing.

    `norm` is the gradient's norm. An `if` on it would wait for the GPU, so clipping and skipping are arithmetic.
    """
    model.clock.mark("update")
    max_norm = grad_clip if grad_clip else math.inf
    clip_factor = (norm / max_norm).clamp(min=1)
    divisor = n_tokens * clip_factor  # turns the summed gradient into a mean, and clips it
    skip = (~norm.isfinite()).to(norm.dtype)  # 1 if the gradient holds an infinity or a NaN, else 0
    model.t += 1 - skip

    for l in range(model.config.L + 1):
        chunk = model.store.fetch(l, "update")
        if isinstance(chunk.layout, MuonLayout):
            done = update_with_muon(model, chunk, chunk.layout, divisor, skip, hyper)
        else:
            assert chunk.weights is not None
            master, weights, grad, m, v, n_decay = chunk.state  # kernels.adamw explains each of these
            model.k.adamw(master, weights, grad, m, v, n_decay, t=model.t, divisor=divisor, skip=skip, **hyper)
            done = model.ranks.share_weights(chunk.weights)  # ZeRO only; runs while the next chunk is updated
        model.store.release(l, after=done)
    model.clock.mark("reduce")
    model.ranks.wait()


def train_step(
    model: Model,
    batches: Sequence[Batch],
    lr: float,
    weight_decay: float = WEIGHT_DECAY,
    grad_clip: float = GRAD_CLIP,
    beta2: float = BETA2,
) -> Tensor:
    """One update. This rank's part of the batch comes in pieces that fit in memory, micro-batches, each (B, T + 1).

    Every rank must give batches of the same shapes, and if one rank gives masks, all must.
    Returns (loss, accuracy, gradient norm), still on the device.
    """
    if not model.store.training:
        raise UserError("this model is for inference only, and has no optimizer; load it without inference_only")

    model.store.zero_gradients()
    loss_and_hits = model.t.new_zeros(2)
    for i, batch in enumerate(batches):
        last = i == len(batches) - 1  # only then are the gradients complete, and ready to be sent
        loss_and_hits += forward_backward(model, batch, reduce=last and model.ranks.overlap)
    finish_reducing(model)

    model.clock.mark("norm")
    n_tokens = count_targets(model, batches)
    our_squares = model.store.squared_norm()
    loss, hits, squares = model.ranks.sum(torch.stack([*loss_and_hits, our_squares]))  # three sums, in one message
    norm = squares.sqrt() / n_tokens

    update(model, norm, n_tokens, grad_clip, lr=lr, weight_decay=weight_decay, beta1=0.9, beta2=beta2, eps=1e-8)
    return torch.stack([loss / n_tokens, hits / n_tokens, norm])


def count_targets(model: Model, batches: Sequence[Batch]) -> int | Tensor:
    """How many targets are scored in this step, on all ranks together. The summed loss is divided by this number."""
    ours = sum(x[:, 1:].numel() if isinstance(x, Tensor) else int(x[1].count_nonzero()) for x in batches)
    if all(isinstance(batch, Tensor) for batch in batches):  # without masks, every rank scores as many
        return model.ranks.world * ours
    total = model.ranks.sum(torch.full((), ours, device=model.t.device))
    return total.clamp(min=1)  # if nothing is scored, the loss is 0 and not 0 / 0


def finish_reducing(model: Model) -> None:
    """Afterwards the gradients are sums over all ranks."""
    model.clock.mark("reduce")
    if not model.ranks.overlap:  # --overlap 0, for comparison: no all-reduce was started during the backward pass
        for l in range(model.config.L + 1):
            chunk = model.store.fetch(l, "reduce")
            assert chunk.grad is not None
            done = model.ranks.reduce(chunk.grad)
            model.store.release(l, after=done)
    model.ranks.wait()


# ---------------------------------------------------------------------------------------------------------------------
# The loop

MAX_SKIPPED = 10  # skipped updates in a row that end a run


def learning_rate(step: int, peak: float, warmup: int, steps: int, decay_frac: float) -> float:
    """For a step counted from 0: a straight line up to `peak`, then half a cosine down to peak * decay_frac."""
    if step < warmup:
        return peak * (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return peak * (decay_frac + (1 - decay_frac) * cosine)


def linear_learning_rate(step: int, peak: float, warmup: int, steps: int, decay_frac: float, cooldown: float) -> float:
    """The same warm-up, then flat, then a straight line down for the last `cooldown` fraction of the other steps."""
    if step < warmup:
        return peak * (step + 1) / warmup
    height = min(1, (steps - step) / (cooldown * (steps - warmup)))
    return peak * (decay_frac + (1 - decay_frac) * height)


@dataclass(frozen=True)
class Schedule:
    """What the loop does, and when. Each field has the meaning of the flag with the same name."""

    num_iterations: int
    learning_rate: float
    warmup_iters: int = 0
    learning_rate_decay_frac: float = 1
    weight_decay: float = WEIGHT_DECAY
    grad_clip: float = GRAD_CLIP
    beta2: float = BETA2
    val_loss_every: int = 0  # 0 for never
    checkpoint_every: int = 0  # 0 for only after the last step
    sample_every: int = 0  # 0 for never
    profile_steps: range | None = None
    output_dir: str = ""  # the loop itself writes only the profile there
    schedule: Literal["cosine", "linear"] = "cosine"
    cooldown_frac: float = 0.6

    def lr(self, step: int) -> float:
        """For a step counted from 1."""
        peak, warmup, decay_frac = self.learning_rate, self.warmup_iters, self.learning_rate_decay_frac
        if self.schedule == "linear":
            return linear_learning_rate(step - 1, peak, warmup, self.num_iterations, decay_frac, self.cooldown_frac)
        return learning_rate(step - 1, peak, warmup, self.num_iterations, decay_frac)

    def is_due(self, step: int, every: int) -> bool:
        """True every `every` steps, and after the last step."""
        return every > 0 and (step % every == 0 or step == self.num_iterations)


class Run:
    """Everything the loop needs from outside: batches, logging, validation, checkpoints.

    Subclass it for a loop of your own. The command line's subclass, in llmpy/run/job.py, uses only `step` from here.
    """

    signals: Sequence[int] = ()  # stop signals such as Ctrl-C, as they arrive. A long validation can check for them

    def batches(self, step: int) -> Sequence[Batch]:
        """This rank's micro-batches for a step, which is counted from 1."""
        raise NotImplementedError

    def step(self, model: Model, batches: Sequence[Batch], lr: float, schedule: Schedule) -> Tensor:
        return train_step(model, batches, lr, schedule.weight_decay, schedule.grad_clip, schedule.beta2)

    def log(self, record: Record) -> None:
        print(f"step {record.step} | loss {record.loss:.6f}")

    def validate(self, model: Model, step: int) -> None:
        raise NotImplementedError("the schedule has a val_loss_every, so give your Run a validate method")

    def sample(self, model: Model) -> None:
        raise NotImplementedError("the schedule has a sample_every, so give your Run a sample method")

    def save(self, model: Model, step: int) -> None:
        """The last update may itself have spoiled the weights. Check their loss before you replace a checkpoint."""
        if model.ranks.rank == 0:
            print(f"step {step} is not saved, as this Run has no save method of its own")


def train(model: Model, run: Run, schedule: Schedule, start: int = 0) -> Metrics:
    """Takes the steps after `start`, up to the last step or until Ctrl-C. Returns the run's metrics."""
    ranks, steps = model.ranks, schedule.num_iterations
    metrics = Metrics(model.clock)  # brings each step's numbers from the device
    profiler = Profiler(schedule.profile_steps, schedule.output_dir, model.clock, ranks.rank)
    if start == 0 and schedule.val_loss_every > 0:
        run.validate(model, 0)
    if start == 0 and steps == 0 and schedule.sample_every > 0:
        run.sample(model)

    with stop_requests() as signals, profiler:
        run.signals = signals  # a list that grows when the user presses Ctrl-C
        for step in range(start + 1, steps + 1):
            lr = schedule.lr(step)
            with profiler.step(step):
                numbers = run.step(model, run.batches(step), lr, schedule)
                metrics.push(step, lr, numbers, stop=ranks.vote(len(run.signals) > 0))

            last = step == steps
            validate = schedule.is_due(step, schedule.val_loss_every)
            save = schedule.is_due(step, schedule.checkpoint_every) or last
            sample = schedule.is_due(step, schedule.sample_every)

            # On a GPU the numbers are read a step late, unless the host is about to wait for the device anyway.
            for record in metrics.read(everything=validate or save or sample):
                if ranks.rank == 0:
                    run.log(record)

            # metrics.skipped counts the updates in a row whose gradient was not finite. One may be the batch's fault,
            # so a run that ends there is still saved. Two mean that the weights have diverged, and are not saved.
            # Such a run may yet recover, so it goes on until MAX_SKIPPED.
            updated = metrics.skipped == 0
            diverged = metrics.skipped >= 2 or metrics.skipped == step - start  # or no update has worked yet
            if diverged and (last or metrics.skipped >= MAX_SKIPPED):
                raise UserError(
                    f"the gradient has been non-finite since step {metrics.step - metrics.skipped + 1}; lower "
                    "--learning_rate, or use --dtype float32. If you have edited the maths, run python -m dev.gradcheck"
                )

            if metrics.stop and not last:  # Ctrl-C on any rank. All ranks read the same vote, so all stop at this step
                if not diverged:
                    run.save(model, step)
                break
            if validate:
                run.validate(model, step)
            if save and (updated or last):
                run.save(model, step)
            if sample and updated:
                run.sample(model)
    return metrics


# ---------------------------------------------------------------------------------------------------------------------
# Storage. One table's tensors lie end to end in one flat buffer, a chunk:
#
#     | qkvw          | attprojw | fcw             | fcprojw         | biases, LayerNorms | padding |
#
# The gradients and Adam's moments have the same layout. So a block needs one AdamW call and one all-reduce.


class Layout:
    """Where each tensor lies in a chunk, and which slices of the chunk this rank works on. There are `world` ranks.

    Normally every rank makes the same update to the whole chunk. With `zero` (ZeRO stage 1), each rank updates one
    slice, its shard, and sends the result to the others. On one rank, `norm_slice` and `shard` are the whole chunk.
    """

    def __init__(self, shapes: Shapes, rank: int = 0, world: int = 1, zero: bool = False) -> None:
        matrices = {name: shape for name, shape in shapes.items() if len(shape) >= 2}
        vectors = {name: shape for name, shape in shapes.items() if len(shape) < 2}
        self.shapes = matrices | vectors  # the matrices go first, so that weight decay works on one slice
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.used = sum(self._sizes)
        per_rank = math.ceil(self.used / (128 * world)) * 128
        self.size = per_rank * world  # padded, so that it divides among the ranks. The padding stays zero
        self.norm_slice = slice(rank * per_rank, (rank + 1) * per_rank)  # this rank's part of the gradient norm
        self.shard = self.norm_slice if zero else slice(0, self.size)  # the part that this rank updates
        self.shard_size = self.shard.stop - self.shard.start
        end_of_matrices = sum(math.prod(shape) for shape in matrices.values())
        self.n_decay = max(0, min(end_of_matrices, self.shard.stop) - self.shard.start)  # values with weight decay
        self.n_muon = 0  # values at the start of the shard that Muon updates, in place of AdamW

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """The named tensors. They share their memory with `flat`."""
        pieces = flat[: self.used].split(self._sizes)
        return {name: piece.view(shape) for (name, shape), piece in zip(self.shapes.items(), pieces)}


def chunk_layouts(config: Config, ranks: Ranks, optimizer: str = "adamw") -> list[Layout]:
    layouts = [Layout(shapes, ranks.rank, ranks.world, ranks.zero) for shapes in config.arch.parameter_shapes(config)]
    if optimizer == "muon":
        for l in range(config.L):
            layouts[l] = MuonLayout(layouts[l].shapes, l, ranks.rank, ranks.world, ranks.zero)
    return layouts


@dataclass
class Chunk:
    """Flat buffers that share a layout. A buffer that is not needed at the moment is None.

    A GPU computes in 16-bit floats (bf16), too coarse to add small updates to, so AdamW has a 32-bit (fp32) master.
    """

    layout: Layout
    weights: Tensor | None = None  # in the dtype that the model computes in
    grad: Tensor | None = None  # fp32: the gradient of the loss summed over tokens
    master: Tensor | None = None  # fp32, this rank's shard. In fp32 training it is a slice of `weights`, not a copy
    m: Tensor | None = None  # Adam's two moments: fp32, this rank's shard
    v: Tensor | None = None

    def __setattr__(self, name: str, value: Tensor | None) -> None:
        """Cutting a buffer into named views is slow, so it is done once, when the buffer is assigned."""
        super().__setattr__(name, value)
        if name == "weights":
            self._weight_views = {} if value is None else self.layout.views(value)
        if name == "grad":
            self._grad_views = {} if value is None else self.layout.views(value)

    @property
    def w(self) -> Tensors:
        return Tensors(**self._weight_views)

    @property
    def dw(self) -> Tensors:
        return Tensors(**self._grad_views)

    @property
    def state(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor, int]:
        """What AdamW works on, for this rank's shard. In fp32 training, None takes the place of `weights`."""
        assert self.weights is not None and self.grad is not None and self.master is not None
        assert self.m is not None and self.v is not None
        shard = self.layout.shard
        weights = None if self.weights.dtype == self.master.dtype else self.weights[shard]
        return self.master, weights, self.grad[shard], self.m, self.v, self.layout.n_decay


Use = Literal["forward", "backward", "reduce", "update", "load", "save"]  # what a chunk is fetched for
Fill = Callable[[int, dict[str, Tensor]], None]  # writes the values of chunk l into zeroed tensors, as initialize does


class Store:
    """Holds a model's chunks on the device: 0 to L-1 are the blocks, and L is the outer chunk.

    Here `fetch` only looks a chunk up, and `release` does nothing. Together they mark where a chunk is in use, so that
    the store of --offload can keep the other chunks on a disk.
    """

    def __init__(self, layouts: list[Layout], device: Device, dtype: torch.dtype, k: Kernels, training: bool) -> None:
        self.layouts, self.device, self.dtype, self.training = layouts, device, dtype, training
        self.wide = torch.promote_types(dtype, torch.float32)  # fp32, unless the model is in float64
        self.sum_of_squares = k.sum_of_squares
        self.L = len(layouts) - 1
        self.chunks = {l: self._new_chunk(layouts[l]) for l in self.resident()}

    def resident(self) -> Sequence[int]:
        """The chunks that stay on the device."""
        return range(self.L + 1)

    def _new_chunk(self, layout: Layout) -> Chunk:
        weights = self.zeros(layout.size, self.dtype)
        chunk = Chunk(layout, weights)
        if self.training:
            if self.dtype == self.wide:
                chunk.master = weights[layout.shard]
            else:
                chunk.master = self.zeros(layout.shard_size, self.wide)
            chunk.m = self.zeros(layout.shard_size, self.wide)
            chunk.v = self.zeros(layout.shard_size - layout.n_muon, self.wide)
        return chunk

    def zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.device.where)

    def fetch(self, l: int, use: Use) -> Chunk:
        """Chunk l, ready on the device until it is released. The outer chunk needs no release."""
        chunk = self.chunks[l]
        if use == "backward" and chunk.grad is None:
            # Allocated only now, so that it reuses the memory of activations that the backward pass has freed.
            chunk.grad = self.zeros(chunk.layout.size, self.wide)
        return chunk

    def release(self, l: int, after: Done | None = None) -> None:
        """The caller has finished with chunk l. If a collective is still using it, `after` marks when that ends."""

    def zero_gradients(self) -> None:
        for l, chunk in self.chunks.items():
            if l < self.L:
                chunk.grad = None  # `fetch` will make a new one
            elif chunk.grad is not None:  # the outer chunk is so large that allocating it again would fragment memory
                chunk.grad.zero_()

    def squared_norm(self) -> Tensor:
        """The sum of the gradient's squares, over this rank's norm_slice of every chunk."""
        grads = [chunk.grad[chunk.layout.norm_slice] for chunk in self.chunks.values() if chunk.grad is not None]
        return torch.stack([self.sum_of_squares(grad) for grad in grads]).sum()

    def load(self, **fills: Fill | None) -> None:
        """Takes a Fill for each of `master` (which also sets the weights), `m` and `v`. Without one, they are zero."""
        for l, layout in enumerate(self.layouts):
            chunk = self.fetch(l, "load")
            adamw_shard = slice(layout.shard.start + layout.n_muon, layout.shard.stop)  # Muon has no v
            self._fill(l, fills.get("master"), (chunk.weights, slice(None)), (chunk.master, layout.shard))
            self._fill(l, fills.get("m"), (chunk.m, layout.shard))
            self._fill(l, fills.get("v"), (chunk.v, adamw_shard))
            self.release(l)

    def _fill(self, l: int, fill: Fill | None, *buffers: tuple[Tensor | None, slice]) -> None:
        """Makes all of chunk l's values on the host. Each (buffer, part) then copies its part of them."""
        if fill is not None:
            values = torch.zeros(self.layouts[l].size, dtype=self.wide)
            fill(l, self.layouts[l].views(values))
        for buffer, part in buffers:
            if buffer is not None:
                buffer[:] = 0 if fill is None else values[part]

    def close(self) -> None:
        """Releases threads and files, if the store has any."""


@dataclass(frozen=True)
class Stored:
    """Saved weights and moments, as functions that read one chunk at a time. None stands for zeros."""

    master: Fill | None
    m: Fill | None = None
    v: Fill | None = None
    updates: int = 0


def new_model(
    config: Config,
    seed: int = 0,
    ranks: Ranks | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    loss_chunk: int = 512,
    recompute: int = 0,
    optimizer: str = "adamw",
    k: Kernels | None = None,
    store: Store | None = None,
    stored: Stored | None = None,
) -> Model:
    """A model that is ready to train: by default from random weights, on kernels.py, in this process alone on the CPU.

    Ranks never compare their weights, so all must give the same seed. `k` may hold faster kernels, `store` may be an
    empty store of another class or dtype, and `stored` may give the weights to start from.
    """
    if config.C % config.NH != 0:
        raise UserError(f"{config.C} channels do not divide among {config.NH} heads; change C or NH")
    if optimizer not in ("adamw", "muon"):
        raise UserError(f"there is no optimizer called {optimizer!r}; use adamw or muon")
    if ranks is None:
        ranks = Ranks(Device(torch.device("cpu")), alone=True)
    if k is None:
        k = Kernels(**config.arch.new_kernels)
    if store is None:
        store = Store(chunk_layouts(config, ranks, optimizer), ranks.device, dtype, k, training=True)
    if stored is None:
        stored = Stored(master=partial(config.arch.initialize, config, seed))
    if isinstance(store.layouts[0], MuonLayout):
        ranks.may_scatter = False  # Muon needs whole gradients, so even ZeRO must use an all-reduce

    store.load(master=stored.master, m=stored.m, v=stored.v)
    t = torch.full((), stored.updates, dtype=store.wide, device=ranks.device.where)
    return Model(config, store, k, ranks, Clock(ranks.device), t, loss_chunk, recompute)


# ---------------------------------------------------------------------------------------------------------------------
# A mask on the targets, for --loss_on answers: the model reads a whole conversation, but learns only the answers.
# A mask may also hold floats. Each target's loss is then multiplied by its float, its weight, as in DPO and GRPO


def masked_loss(model: Model, x: Tensor, targets: Tensor, mask: Tensor, dx: Tensor | None = None) -> Tensor:
    """chunked_loss for the targets where mask, (B, T), is not 0. Other rows skip the head: their loss and dx are 0."""
    rows = model.store.device.upload(mask.flatten().nonzero()[:, 0])  # found on the host, so nothing waits for a GPU
    weights = model.store.device.upload(mask.detach()[mask != 0].to(model.store.wide))
    picked = x[rows]  # a copy. chunked_loss overwrites it with its gradient
    picked_targets = targets.reshape(1, -1)[:, rows]
    scores = x.new_zeros(2, len(x), dtype=model.store.wide)  # each row's loss and hit
    if len(rows) > 0:
        row_weights = None if mask.dtype == torch.bool else weights  # multiplying by 1 would waste a pass
        losses, hits = chunked_loss(model, picked, picked_targets, None if dx is None else picked, row_weights)
        scores[:, rows] = torch.stack([weights * losses, hits])
    if dx is not None:
        dx.zero_()
        dx[rows] = picked
    return scores


# ---------------------------------------------------------------------------------------------------------------------
# The embedding split, for several ranks. wte is both the head and the embedding, so the backward pass adds to its
# gradient at the start and at the very end. An all-reduce that started after that would have no computation to overlap.
# So the two parts of the gradient are sent separately.


def backward_with_split_embedding(model: Model, dx: Tensor, tokens: Tensor, saved: list[Tensors]) -> None:
    """Like `backward` with `reduce`. The head's part of dwte is reduced first. The embedding's part is only dx."""
    arch, outer, ranks = model.config.arch, model.store.fetch(model.config.outer, "backward"), model.ranks
    assert outer.grad is not None
    dx = arch.final_norm_backward(model.k, dx, saved.pop(), outer.w, outer.dw)
    ranks.reduce(outer.grad)  # runs during the whole loop. From here on, only embedding_backward may add to outer.dw
    for l in reversed(range(model.config.L)):
        dx = backward_and_reduce_block(model, l, dx, saved.pop(), len(tokens), reduce=True)
    model.clock.mark("reduce")
    ranks.wait()
    dx, tokens = ranks.gather(dx), ranks.gather(tokens)  # each rank then adds the rows of all ranks
    model.clock.mark("backward")
    with fixed_order():  # otherwise each GPU would round these sums differently, and the ranks would drift apart
        arch.embedding_backward(model.k, dx, tokens, outer.dw)


# ---------------------------------------------------------------------------------------------------------------------
# --optimizer muon. Muon updates the blocks' matrices, and AdamW updates all other weights


class MuonLayout(Layout):
    """Block l's layout. Muon needs each matrix whole, so under ZeRO the ranks take turns to own a whole block."""

    def __init__(self, shapes: Shapes, l: int, rank: int = 0, world: int = 1, zero: bool = False) -> None:
        super().__init__(shapes, rank, world, zero=False)  # so that the shard is the whole block
        self.owner = l % world
        if zero and rank != self.owner:
            self.shard, self.shard_size, self.n_decay = slice(0, 0), 0, 0
        self.n_muon = self.n_decay  # the matrices, which come first
        self.matrices: list[tuple[int, ...]] = []
        for name, shape in self.shapes.items():
            if name == "qkvw" and shape[0] == 3 * shape[1]:  # three matrices, which are joined only to save matmuls
                self.matrices.append((3, shape[1], shape[1]))
            elif len(shape) >= 2:
                self.matrices.append(shape)


def update_with_muon(
    model: Model, chunk: Chunk, layout: MuonLayout, divisor: Tensor, skip: Tensor, hyper: dict[str, float]
) -> Done | None:
    """One block's part of `update`. Under ZeRO the block's owner does it, while other ranks do their own blocks."""
    k, n = model.k, layout.n_muon
    master, weights, grad, m, v, _ = chunk.state
    if n > 0:
        lr, decay = model.muon_lr_factor * hyper["lr"], hyper["weight_decay"]
        rounded = None if weights is None else weights[:n]  # the bf16 copy of master, if there is one
        k.muon(master[:n], rounded, grad[:n], m[:n], layout.matrices,
               divisor=divisor, skip=skip, lr=lr, beta=0.95, weight_decay=decay)  # fmt: skip
    if n < layout.shard_size:  # the biases and LayerNorms. They have a v, and no weight decay (n_decay is 0)
        rounded = None if weights is None else weights[n:]
        k.adamw(master[n:], rounded, grad[n:], m[n:], v, 0, t=model.t, divisor=divisor, skip=skip, **hyper)
    assert chunk.weights is not None
    return model.ranks.share_block(chunk.weights, layout.owner)


# ---------------------------------------------------------------------------------------------------------------------
# A whole run. Flags, data, twins and checkpoints are in the package llmpy, which imports these four files


def main(argv: list[str] | None = None, from_python: bool = False) -> object:
    """The command line. llmpy.train calls it too, `from_python`, and takes the model from the job that it returns."""
    if importlib.util.find_spec("llmpy") is None:
        sys.exit("error: the command line needs the llmpy folder beside this file; without it, see this file's top")
    importlib.import_module("llmpy").use_trainer(globals())  # this file may be a renamed copy
    from llmpy import checkpoints, flags, machine, memory, report, run, settings, twins
    from llmpy.host_work import on_every_rank  # for work so slow that the other ranks would otherwise time out

    with run.process(from_python) as cleanup:  # on the command line, it turns a UserError into a message
        # Parse the flags. An export and a plan do not train
        asked = flags.parse(argv)
        if asked.export or asked.plan:
            command = run.export_named if asked.export else run.explain
            return command(asked)

        # Join the ranks
        ranks = cleanup.enter_context(join(asked.device, asked.timeout, stay=from_python))
        device = ranks.device

        # Find the run's folder, and the checkpoint that --resume 1 goes on from. A resumed run keeps its flags
        folder = cleanup.enter_context(checkpoints.Folder(asked, ranks, by_default=not from_python))
        resumed = folder.find_checkpoint()
        asked = on_every_rank(ranks, run.complete, folder.asked, resumed, ranks.world)

        # Find the model's shape and its tokenizer, and open the data. A resumed run must have the same data
        origin = on_every_rank(ranks, run.find_model, asked, resumed)
        config = origin.config
        asked, data = on_every_rank(ranks, run.open_data, asked, origin)
        if resumed and not run.has_same_data(asked, data, origin.tokenizer, resumed):
            folder.start_comparing_again()  # the files are the same, but an earlier release read them differently

        # Fill in every default, and fit the run into --memory_budget. `s` has the value of every flag
        s = settings.resolve(asked, config, device, ranks.world, rows=data.train.rows if data.train else 0)
        s, prediction = memory.fit(s, memory.MemoryPredictor(config, device, ranks.world, data.hellaswag))
        s = run.check(s, origin, data, ranks)  # also turns off any validation or sampling that cannot run
        stored = on_every_rank(ranks, origin.weights, s.seed)  # reads a saved model's weights; None for random ones

        # Nothing has been written until now
        folder.claim()
        ranks.configure(s.overlap == 1, s.zero_stage)
        cleanup.enter_context(machine.tensor_cores(device, s.tensorcores))
        log = cleanup.enter_context(report.RunLog(s, config, ranks, prediction))

        # Choose the kernels, and the store that holds the weights (on the device, or offloaded). Build the model
        k = twins.choose(config, device, s)
        store = run.new_store(config, ranks, s, k)
        model = new_model(config, s.seed, ranks, k=k, store=store, stored=stored, **s.for_the_model)
        run.apply_settings(model, s)  # sets Muon's rate, and refuses an edit that these flags would break
        if not from_python:
            cleanup.enter_context(device.cleanup(model.store.close))
            machine.reuse_freed_memory()  # only now, so that what loading needed has been given back

        # Train, and report. The job is the Run that gives the loop its batches, validates, samples and saves.
        # With --inference_only 1 the loop takes no step, and with --chat 1 the chat runs in `finish`
        job = run.Job(s, origin, data, folder, log, model)
        job.introduce()
        with job.running():  # a stop during a validation or a sample ends the `with` early
            metrics = train(model, job, s.for_the_loop, s.step)
            log.say("\n".join(metrics.report()))
        job.finish()
    return job if from_python else None


# Not part of the trainer: llmpy uses this record of the file to notice edits
__source__ = Path(__file__).read_bytes() if "__file__" in globals() else b""
__defined__ = dict(globals())

if __name__ == "__main__":
    main()
