"""Predicts how many bytes of tensors one rank holds at each moment of a step.

Nothing is allocated. GPT-2's step is described by formulas, and any other step is traced (see tracker.py).
"""

import math
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property

import torch

from dist import Device, Ranks
from llmpy import offload, twins
from llmpy.architectures import Edits, family, find_edits, tables
from llmpy.flags import Settings
from llmpy.memory.allowance import Examples, cpu_allowance, flags_allowance, gpu_allowance, other_passes
from llmpy.memory.tracker import Traced, trace
from llmpy.twins import fused
from train_gpt2 import Config, Layout, MuonLayout

PARTS = ["weights", "master weights", "Adam's moments", "gradients", "saved activations", "loss chunk", "working"]
# An edit to one of these functions does not change the memory
_SAME_MEMORY = {"initialize", "learning_rate", "train_step", "forward_backward", "update", "adamw"}
_SAME_MEMORY |= {"linear_learning_rate", "MuonLayout", "update_with_muon", "muon", "Schedule"}
_STATISTICS = ("mean", "rstd", "lse")  # saved in fp32, whatever the dtype


@dataclass
class Moment:
    name: str  # as the profiler names its ranges
    parts: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.parts.values())


@dataclass
class Prediction:
    timeline: list[Moment]  # the highest point of each phase, through the step's last micro-batch
    allowance: int  # bytes beyond our tensors; see allowance.py
    offloaded: int  # bytes in host memory or on the disk
    moved: tuple[int, int]  # bytes that offload copies in and out in a step
    remark: str = ""  # how far the figures are valid for an edited step

    @property
    def peak(self) -> Moment:
        return max(self.timeline, key=lambda moment: moment.total)

    @property
    def needed(self) -> int:
        return self.peak.total + self.allowance


def saved_activations(config: Config, recompute: int) -> dict[str, int]:
    """What the shipped block keeps for its backward, in values per token."""
    C = config.C
    saved = {"x1": C}
    if recompute < 3:
        saved |= {"qkv": 3 * C, "att": C, "x2": C, "fch": 4 * C}
        saved |= {"mean1": 1, "rstd1": 1, "lse": config.NH, "mean2": 1, "rstd2": 1}
    if recompute < 2:
        saved |= {"ln1": C, "ln2": C}
    if recompute < 1:
        saved |= {"gelu": 4 * C}
    return saved


@dataclass
class MemoryPredictor:
    config: Config
    device: Device
    world: int
    examples: Examples = field(default=Examples(), kw_only=True)

    def layouts(self, settings: Settings) -> tuple[Layout, Layout]:
        """The layouts of the largest block and of the outer chunk, on rank 0. No other rank holds more."""
        *blocks, outer = tables(self.config)
        largest = max(blocks, key=lambda table: sum(map(math.prod, table.values())))
        place = 0, self.world, settings.zero_stage == 1
        block = MuonLayout(largest, 0, *place) if settings.optimizer == "muon" else Layout(largest, *place)
        return block, Layout(outer, *place)

    def updated_blocks(self, settings: Settings) -> range:
        """The blocks of which rank 0 has a shard."""
        return range(0, self.config.L, self.world if settings.optimizer == "muon" and settings.zero_stage else 1)

    def _ranks(self, settings: Settings) -> Ranks:
        """Not connected to any other rank, but otherwise set up like the run's."""
        ranks = Ranks(Device(torch.device("meta")), overlap=settings.overlap == 1, alone=True)
        ranks.world, ranks.zero = self.world, settings.zero_stage == 1
        ranks.may_split, ranks.may_scatter = self._edits.may_split, settings.optimizer != "muon"
        return ranks

    @cached_property
    def _edits(self) -> Edits:
        return find_edits(self.config)

    @cached_property
    def _traces(self) -> dict[str, list[Traced] | str]:
        return {}

    def _traced(self, settings: Settings, chosen: dict[str, str]) -> tuple[Traced | None, str]:
        """The memory of an edited step, and a remark. Two batch sizes are traced, and others are interpolated."""
        edited = self._edits.parts.keys() - _SAME_MEMORY
        if not edited and family(self.config) == "gpt2":
            return None, ""
        how = chosen, getattr(torch, settings.dtype), settings.sequence_length, settings.recompute
        if repr(how) not in self._traces:
            try:
                self._traces[repr(how)] = [trace(self.config, *how[:2], B, *how[2:]) for B in (2, 4)]
            except Exception as error:  # whatever edited code can raise
                self._traces[repr(how)] = f"{type(error).__name__}: {error}".splitlines()[0]
        if isinstance(found := self._traces[repr(how)], str):
            return None, (f"activations are counted as GPT-2's, since a trace of the edited step raised {found}. If "
                          "that is a bug, python -m dev.gradcheck finds it; if the step only needs values, which a "
                          "trace lacks, use --plan 1 --plan_measure 1")  # fmt: skip
        two, four = map(astuple, found)
        line = Traced(*(a + (b - a) * (settings.batch_size - 2) // 2 for a, b in zip(two, four)))
        *blocks, _ = tables(self.config)
        unequal = "" if blocks.count(blocks[0]) == len(blocks) else ", but every block is counted as the largest"
        remark = f"activations are from a trace of the {'edited ' * bool(edited)}step{unequal}"
        return replace(line, loss_row=found[1].loss_row), remark

    def __call__(self, settings: Settings, chosen: dict[str, str] | None = None) -> Prediction:
        """`chosen` names the version of each kernel. By default, the versions that twins.choose should pick."""
        config, L, dtype = self.config, self.config.L, getattr(torch, settings.dtype)
        chosen = chosen or twins.expected(config, self.device, settings, settings.sequence_length, self._edits)
        B, T, e = settings.batch_size, settings.sequence_length, dtype.itemsize
        N, micro_steps = B * T, settings.micro_steps(self.world)
        block, outer = self.layouts(settings)
        slots = settings.slots(L)
        held = slots or L  # blocks on the device

        # What lives through the whole run. In fp32 the master weights are the weights.
        updated = self.updated_blocks(settings)
        shards = (slots or len(updated)) * block.shard_size + outer.shard_size
        moments = 2 * shards - (slots or len(updated)) * block.n_muon
        if settings.inference_only:
            shards = moments = 0
        state = dict(zip(PARTS, [e * (held * block.size + outer.size), 4 * shards * (e < 4), 4 * moments]))

        def gradients(blocks_done: int) -> int:
            """A block's gradient is made when the first micro-batch's backward reaches it."""
            if settings.inference_only:
                return 0
            blocks = slots or (L if micro_steps > 1 else blocks_done)
            return 4 * (blocks * block.size + outer.size)

        def saved_bytes(recompute: int) -> int:
            table = saved_activations(config, recompute)
            return N * sum(width * (4 if name.startswith(_STATISTICS) else e) for name, width in table.items())

        kept = 0 if settings.inference_only else saved_bytes(settings.recompute)
        whole, x = saved_bytes(0), N * config.C * e
        rows = min(settings.loss_chunk or N, N)
        logits = rows * config.Vp * e
        cpu = self.device.where.type == "cpu"
        scratch = _scratch(config, chosen, B, T, rows, dtype, cpu)
        timeline = []

        # The peak of each phase, beyond the saved activations. A block holds all that it computes until it returns.
        # It also holds its inputs: x1 in the first block (counted as saved); later the branch, and x2 if not saved.
        first_forward = whole - kept + scratch["forward"]
        forward, loss = first_forward + (2 * x if kept <= x else x), x + scratch["loss"]
        backward = whole - kept + 2 * x + scratch["backward"]  # 2x is the head's gradient and the incoming one
        traced, remark = self._traced(settings, chosen)
        if traced:
            freed = traced.kept if settings.inference_only else 0
            kept, backward = traced.kept - freed, traced.backward
            first_forward, forward = traced.first_forward + freed, traced.forward + freed
            stock_loss = not self._edits.parts.keys() & {"chunked_loss", "head", "classifier", "matmul_backward"}
            loss = traced.loss - x - 8 * N + (scratch["loss"] if stock_loss else rows * traced.loss_row - logits)

        loss += x * settings.chats  # masked_loss copies the scored rows

        def at(name: str, gradients: int, saved: int, working: int, logits: int = 0) -> None:
            tokens_and_scores = 8 * B * (T + 1) + 8 * N
            parts = dict(zip(PARTS[3:], [gradients, saved, logits, working + tokens_and_scores]))
            timeline.append(Moment(name, state | parts))

        for l in range(L):
            at(f"forward block {l}", gradients(0), (l + 1) * kept, forward if l else first_forward)
        at("loss", gradients(0), L * kept + x + 8 * N, loss, logits)
        if not settings.inference_only:
            for l in reversed(range(L)):
                at(f"backward block {l}", gradients(L - l), (l + 1) * kept, backward)
            split = self._ranks(settings).splits_embedding(x, 4 * outer.size)
            dx = x * (self.world if split else 1)
            sorts = split and "fused" in (chosen["encoder"], chosen.get("lookup"))
            summed_rows = config.Vp if sorts else T  # of wte, or else of wpe
            at("backward", gradients(L), 0, x + dx + max(x * split, 2 * dx * (e < 4) + 4 * summed_rows * config.C))
            largest = max(block.shard_size - block.n_muon, outer.shard_size)
            adamw = {"plain": 20 * largest, "fused": 4 * min(largest, fused.adamw_tile(cpu))}.get(chosen["adamw"], 0)
            for_the_norm = largest // 32
            at("update", gradients(L), 0, max(adamw, _muon_scratch(block, chosen, e, cpu), for_the_norm))

        tensors = max(moment.total for moment in timeline)
        buffers = offload.buffer_bytes(block, e, not settings.inference_only) if slots else {}
        offloaded = sum(n * (L if kind in ("weights", "grad") else len(updated)) for kind, n in buffers.items())
        moved = bytes_per_step(block, e, L, slots, micro_steps, settings.overlap, updated) if slots else (0, 0)
        most = tensors
        for b, t, their_rows, cached in other_passes(settings, config, self.examples):
            working = e * cached + _forward_only(config, chosen, b, t, their_rows, dtype, cpu)
            most = max(most, sum(state.values()) + gradients(L) + working)
            logits = max(logits, their_rows * config.Vp * e)
        if self.device.is_cuda:
            allowance = gpu_allowance(most, self.world)
        else:
            allowance = cpu_allowance(most, logits, outer.size)
            allowance += flags_allowance(settings, L, self.world, self.examples, traced=bool(remark))
            remark += ". Tracing loads more of PyTorch, which adds 200 MB to the allowance" if remark else ""
        return Prediction(timeline, most - tensors + allowance, offloaded, moved, remark)


def _muon_scratch(block: Layout, chosen: dict[str, str], e: int, cpu: bool) -> int:
    """The most that Muon holds at once. Counted for GPT-2's matrices, in twelfths of them, and scaled for others."""
    twelfths = 48 if chosen.get("muon") == "plain" else 46 if cpu else 28 if e < 4 else 44
    return 4 * block.n_muon * twelfths // 12


def _forward_only(
    config: Config, chosen: dict[str, str], B: int, T: int, rows: int, dtype: torch.dtype, cpu: bool
) -> int:
    """The most that a forward pass holds if it keeps nothing: in a block, or at the loss."""
    e = dtype.itemsize
    scratch, x = _scratch(config, chosen, B, T, rows, dtype, cpu), B * T * config.C * e
    block = B * T * e * sum(saved_activations(config, 0).values()) + 2 * x + scratch["forward"]
    return max(block, x + rows * config.Vp * e + scratch["loss"])


def _scratch(
    config: Config, chosen: dict[str, str], B: int, T: int, rows: int, dtype: torch.dtype, cpu: bool
) -> dict[str, int]:
    """The most that the kernels hold at once in each phase. The plain ones keep several fp32 temporaries."""
    plain = {op: version == "plain" for op, version in chosen.items()}
    e, half = dtype.itemsize, dtype.itemsize < 4
    x, x32 = B * T * config.C * e, B * T * config.C * 4  # one (N, C) activation, as stored and in fp32
    scores = B * config.NH * T * T * 4

    def for_dw(n: int, outputs: int, inputs: int) -> int:
        """What matmul_backward holds while it adds to dw, given n rows."""
        if chosen["matmul"] == "tiled":
            return e * min(outputs * inputs, fused.CPU_DW_TILE)
        if not (half and plain["matmul"]):
            return 0
        return e * outputs * inputs if dtype == torch.bfloat16 else 4 * n * (outputs + inputs)  # fp16 is widened

    # Forward: beyond the block's saved activations. The GELU (4x) and all after the attention (10x) do not exist yet.
    gelu = (4 + half) * 4 * x32 - 4 * x if plain["gelu"] else 0
    attention = 5 * x32 + scores - 11 * x if plain["attention"] else 0
    forward = max(2 * x, x + gelu, attention)

    # Backward: each call's peak, on top of the gradients that block_backward has named so far.
    mlp = 8 * x if plain["gelu"] else 4 * x  # dgelu and dfch; a twin writes the second over the first
    fused_attention = (8 + 2 * (T > fused.CPU_KEYS)) * x32 if half and cpu else 6 * x  # in fp32 on a CPU
    backward = max(
        4 * x + ((6 + half) * 4 * x32 if plain["gelu"] else 0),
        mlp + for_dw(B * T, 4 * config.C, config.C),
        mlp + 3 * x + (13 * x32 + 2 * scores if plain["attention"] else fused_attention),
        mlp + 6 * x + for_dw(B * T, 3 * config.C, config.C),
        mlp + 7 * x + ((5 + half) * x32 if plain["layernorm"] else 3 * x32 if half and cpu else x),
    )

    tile = min(rows, fused.CPU_LOGIT_ROWS) if half and cpu else rows  # the fused classifier's rows at a time
    fused_classifier = 4 * tile * (half * config.Vp + max(config.Vp // 128, 128))
    classifier = {"plain": (1 + half) * rows * config.V * 4, "fused": fused_classifier}
    head = max(for_dw(rows, config.Vp, config.C), rows * config.C * e)
    return {"forward": forward, "backward": backward, "loss": max(classifier.get(chosen["classifier"], 0), head)}


def bytes_per_step(
    layout: Layout, itemsize: int, L: int, n: int, micro_steps: int, overlap: int, updated: range | None = None
) -> tuple[int, int]:
    """What offload copies in and out in a step that follows another, with n slots, if it updates these blocks."""
    updated = range(L) if updated is None else updated
    sizes = offload.buffer_bytes(layout, itemsize)
    weights, grad, shard = sizes["weights"], sizes["grad"], sizes["m"]
    state = sizes["m"] + sizes["v"] + sizes.get("master", 0)
    turning = L - n  # cache misses of a pass that reverses direction: the last n blocks are still in their slots
    repeating = L - max(0, 2 * n - L)  # misses of a pass that starts again: only a block with its own slot stays
    ours_turning, ours_repeating = sum(l >= n for l in updated), sum(not L - n <= l < n for l in updated)
    inward = weights * (repeating + turning * (2 * micro_steps - 1 + ("master" not in sizes))) + state * ours_repeating
    inward += grad * repeating * (micro_steps - 1)  # the first micro-batch starts from zero
    inward += shard * ours_turning if overlap else grad * turning + shard * ours_repeating
    return inward, L * (grad * (micro_steps - overlap) + weights) + len(updated) * (shard + state)


def size(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.1f} MB"
