"""Ring attention, or context parallelism:  torchrun --nproc-per-node 2 -m lessons.ring_attention

The problem: one sequence is so long that its activations do not fit. So give each rank T/W positions of every
sequence. Only attention notices, as a query needs the keys and values of all earlier positions. Its T x T scores
become W x W tiles, and rank r makes row r, a tile at a time, while the keys and values go round a ring:

                          keys of rank 0    1       2       3
    queries of rank 0           hop 0       .       .       .          . is all in the future,
                    1           hop 1     hop 0     .       .            so it is never computed
                    2           hop 2     hop 1   hop 0     .
                    3           hop 3     hop 2   hop 1   hop 0

What changes from data_parallel.py: the batch is divided along T and not along B, and attention is written anew.
Below, q is (B, NH, T/W, hs), and kv is the keys and the values stacked, (2, B, NH, T/W, hs).
"""

import argparse
import math

import torch
from torch import Tensor

import kernels as k
from lessons import plain, ranks
from lessons.data_parallel import SAVED, flat_gradient, ring_reduce_scatter, size, start_passing
from lessons.plain import NH, OUTER, B, C, L, Model, Saved, T, Table


def scores(q: Tensor, keys: Tensor, first: int) -> Tensor:
    """Of our queries against keys that begin at position `first`. Those in a query's future get -inf."""
    ours, theirs = ranks.share(torch.arange(T)), first + torch.arange(keys.shape[2])  # positions
    future = theirs > ours.unsqueeze(1)  # a row for each query, and a column for each key
    tile = (q @ keys.mT / math.sqrt(C // NH)).masked_fill(future, -math.inf)
    ranks.hold("scores", tile)
    return tile


def tile_forward(q: Tensor, kv: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """Attention as if these keys were all there is. Returns its output, and lse, the log of its softmax's total."""
    tile = scores(q, kv[0], first)
    return tile.softmax(3) @ kv[1], tile.logsumexp(3, keepdim=True)


def tile_backward(dout: Tensor, q: Tensor, kv: Tensor, first: int, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """These keys' part of dq, and our queries' part of dkv. out and lse are those of the whole row of tiles."""
    att = (scores(q, kv[0], first) - lse).exp()
    dscores = att * (dout @ kv[1].mT - (dout * out).sum(3, keepdim=True)) / math.sqrt(C // NH)
    return dscores @ kv[0], torch.stack([dscores.mT @ q, att.mT @ dout])


# The naive way: gather every rank's keys and values, and make our whole row as one wide tile.


def gathered_forward(q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
    return tile_forward(q, torch.cat(ranks.all_gather(kv), dim=3), 0)


def gathered_backward(dout: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    dq, dkv = tile_backward(dout, q, torch.cat(ranks.all_gather(kv), dim=3), 0, out, lse)
    by_owner = torch.stack(dkv.chunk(ranks.world(), dim=3))  # [r] is our term of the dkv of rank r's positions
    return dq, ring_reduce_scatter(by_owner)[0]  # every rank's term of ours, added up


# The clever way: hold one rank's keys and values at a time, and pass them on while they are being used.


def ring_forward(q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
    r, W = ranks.rank(), ranks.world()
    out, lse = torch.zeros_like(q), torch.full_like(q[..., :1], -math.inf)  # no keys so far: a total of 0
    for hop in range(W):
        owner, arriving = (r - hop) % W, torch.empty_like(kv)
        passing = start_passing(kv, arriving) if hop < W - 1 else []
        if owner <= r:
            tile_out, tile_lse = tile_forward(q, kv, owner * T // W)
            both = torch.logaddexp(lse, tile_lse)  # the online softmax: each counts by its share of the new total
            out, lse = out * (lse - both).exp() + tile_out * (tile_lse - both).exp(), both
        ranks.wait(passing)
        kv = arriving
    return out, lse


def ring_backward(dout: Tensor, q: Tensor, kv: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """dq stays here and grows. dkv follows its kv round the ring, and one last hop brings it home."""
    r, W = ranks.rank(), ranks.world()
    dq, dkv = torch.zeros_like(q), torch.zeros_like(kv)
    for hop in range(W):
        owner, arriving = (r - hop) % W, torch.empty_like(kv)
        passing = start_passing(kv, arriving) if hop < W - 1 else []
        if owner <= r:
            tile_dq, tile_dkv = tile_backward(dout, q, kv, owner * T // W, out, lse)
            dq, dkv = dq + tile_dq, dkv + tile_dkv
        ranks.wait(passing)
        kv = arriving
        if W > 1:
            leaving, dkv = dkv, torch.empty_like(dkv)
            ranks.wait(start_passing(leaving, dkv))
    return dq, dkv


def split_heads(x: Tensor) -> Tensor:
    """(rows, n C) -> (n, B, NH, T/W, hs), where n is 3 for qkv and otherwise 1."""
    x = x.view(B, len(x) // B, -1, NH, C // NH)  # (B, T/W, n, NH, hs)
    return x.permute(2, 0, 3, 1, 4).contiguous()


def merge_heads(x: Tensor) -> Tensor:
    """The way back, through (B, T/W, n, NH, hs) again."""
    return x.permute(1, 3, 0, 2, 4).reshape(-1, len(x) * C)


def attention_branch_forward(x: Tensor, w: Table, saved: Saved, variant: str) -> Tensor:
    ln, _, mean, rstd = k.layernorm_forward(x, None, w["ln1w"], w["ln1b"])
    qkv = split_heads(k.matmul_forward(ln, w["qkvw"], w["qkvb"]))
    attention_forward = gathered_forward if variant == "gathered" else ring_forward
    out, lse = attention_forward(qkv[0], qkv[1:])  # new
    att = merge_heads(out.unsqueeze(0))
    saved.append((x, mean, rstd, ln, qkv, att, lse))
    return k.matmul_forward(att, w["attprojw"], w["attprojb"])


def attention_branch_backward(dout: Tensor, w: Table, dw: Table, saved: Saved, variant: str) -> Tensor:
    x, mean, rstd, ln, qkv, att, lse = saved.pop()
    datt = k.matmul_backward(dout, att, w["attprojw"], dw["attprojw"], dw["attprojb"])
    attention_backward = gathered_backward if variant == "gathered" else ring_backward
    dq, dkv = attention_backward(split_heads(datt)[0], qkv[0], qkv[1:], split_heads(att)[0], lse)  # new
    dqkv = merge_heads(torch.cat([dq.unsqueeze(0), dkv]))
    dln = k.matmul_backward(dqkv, ln, w["qkvw"], dw["qkvw"], dw["qkvb"])
    return k.layernorm_backward(dln, None, x, mean, rstd, w["ln1w"], dw["ln1w"], dw["ln1b"])


def forward_backward(tokens: Tensor, targets: Tensor, w: Model, dw: Model, variant: str) -> Tensor:
    """tokens, targets: (B, T/W)."""
    saved: Saved = []
    x = k.encoder_forward(tokens, w[OUTER]["wte"], ranks.share(w[OUTER]["wpe"]))  # new: the rows of our positions
    for l in range(L):
        x = x + attention_branch_forward(x, w[l], saved, variant)
        x = x + plain.mlp_branch_forward(x, w[l], saved)
    ranks.hold("activations", saved)
    loss, dx = plain.head(x, targets, w[OUTER], dw[OUTER])
    for l in reversed(range(L)):
        dx = dx + plain.mlp_branch_backward(dx, w[l], dw[l], saved)
        dx = dx + attention_branch_backward(dx, w[l], dw[l], saved, variant)
    k.encoder_backward(dx, tokens, dw[OUTER]["wte"], ranks.share(dw[OUTER]["wpe"]))
    return loss


def formulas(variant: str) -> dict[str, tuple[str, float]]:
    W, N, P = ranks.world(), B * T, L * size(0) + size(OUTER)
    hops, hops_as_text = 3 * (W - 1), "(3W-3)"  # in a block: kv forward, kv backward, and dkv
    if variant == "ring" and W > 1:
        hops, hops_as_text = hops + 1, "(3W-2)"  # one more brings dkv home
    columns, as_text = (T, "T") if variant == "gathered" else (T / W, "T/W")
    return {
        "sent": (f"2 (W-1)/W 4P + {hops_as_text} 8LCN/W", 2 * (W - 1) / W * 4 * P + hops * 8 * L * C * N / W),
        "weights": ("4P", 4 * P),
        "gradients": ("4P", 4 * P),
        "moments": ("8P", 8 * P),
        "activations": ("4 L N/W (16C + NH + 4)", 4 * L * N / W * SAVED),
        "scores": (f"4 B NH T/W {as_text}", 4 * B * NH * T / W * columns),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variant", choices=["gathered", "ring"], default="ring")
    options, text = plain.read_options(parser)
    ranks.join()
    ranks.must_divide(T, "positions of a sequence (T)")

    w = {l: plain.initialize(l) for l in range(L + 1)}
    m, v = plain.zeros_like(w), plain.zeros_like(w)
    flat, _, dw = flat_gradient()
    for step in range(1, options.steps + 1):
        tokens, targets = plain.get_batch(text, step)
        flat.zero_()
        loss = forward_backward(ranks.share(tokens, dim=1), ranks.share(targets, dim=1), w, dw, options.variant)
        ranks.all_reduce(flat)  # every rank has used every weight, on tokens of its own
        plain.update(w, dw, m, v, step)
        ranks.log(step, loss)

    ranks.hold("weights", w)
    ranks.hold("gradients", dw)
    ranks.hold("moments", [m, v])
    ranks.report(options.steps, formulas(options.variant))
    ranks.leave()


if __name__ == "__main__":
    main()
