"""Gathers a model's tensors from the ranks' shards, so that they can be written to a file."""

import torch
from torch import Tensor

from dist import Ranks
from train_gpt2 import Layout, Model, MuonLayout


def whole_chunk(model: Model, l: int, *kinds: str) -> dict[str, dict[str, Tensor]]:
    """Gathers the named tensors of chunk l's "master", "m" or "v" on the CPU. Every rank must call this.

    The tensors may be views of the store's memory, which are valid until the next fetch.
    """
    chunk = model.store.fetch(l, "save")
    found = {}
    for kind in kinds:
        views = chunk.layout.views(whole_buffer(model.ranks, chunk.layout, getattr(chunk, kind)).cpu())
        found[kind] = {name: views[name] for name in names_in(chunk.layout, kind)}
    model.store.release(l)
    return found


def whole_buffer(ranks: Ranks, layout: Layout, shard: Tensor) -> Tensor:
    """One flat buffer, from each rank's shard of it."""
    if not isinstance(layout, MuonLayout):
        return ranks.gather(shard) if ranks.zero else shard
    whole = torch.cat([shard.new_zeros(layout.size - len(shard)), shard])  # v lacks the matrices, which come first
    ranks.share_block(whole, layout.owner)
    ranks.wait()
    return whole


def names_in(layout: Layout, kind: str) -> list[str]:
    """The names of the tensors in the buffer "master", "m" or "v". Muon's matrices have no v."""
    muons = kind == "v" and isinstance(layout, MuonLayout)
    return [name for name, shape in layout.shapes.items() if not (muons and len(shape) >= 2)]
