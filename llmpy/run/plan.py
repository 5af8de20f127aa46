"""--plan 1: what a run would need, printed, drawn and written to plan.json. It needs no GPU, weights or data."""

import json
import os
import shlex
from argparse import Namespace
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import dist
import train_gpt2
from dist import Device, Ranks, UserError
from llmpy import flags, hub, machine, memory
from llmpy.console import warn
from llmpy.flags import Settings
from llmpy.imports import INSTALLED
from llmpy.memory import PARTS, Candidate, Examples, MemoryPredictor, Prediction, Tracker, size
from llmpy.report import describe_model
from llmpy.run.job import read_hellaswag
from llmpy.run.lengths import with_kind_of_data, with_sequence_length
from llmpy.run.model import build_model, find_model, trained_positions
from llmpy.settings import PRESETS, PRETRAINED, settle
from llmpy.tokenizer import Tokenizer
from train_gpt2 import Config, Stored

VERSION = 1
_MOMENTS = "Adam's moments"  # in plan.json, this includes Muon's
_ABOUT_THE_PLAN = {"plan", "plan_ranks", "plan_measure", "memory_budget"}


def _target(name: str) -> Device:
    """The device that is here, or a description of one that is not. An absent GPU is taken to be an A100 or newer."""
    if name.startswith("cuda") and not torch.cuda.is_available():
        return machine.DescribedGpu()
    return Device(torch.device("mps")) if name == "mps" else dist.choose_device(name)


def explain(asked: Namespace) -> None:
    """Ranks other than 0 do nothing."""
    if int(os.environ.get("RANK", 0)) > 0:
        return
    world, device = asked.plan_ranks or int(os.environ.get("WORLD_SIZE", 1)), _target(asked.device)
    if hub.is_openais(asked.model) and not (asked.architecture or asked.config):  # then the shape needs no hub
        config, tokenizer = Config(*PRESETS[PRETRAINED[asked.model]]), Tokenizer("gpt2")
        trained = config.maxT
    else:
        source, config, tokenizer, asked = find_model(asked)
        trained = trained_positions(source)
    asked = with_sequence_length(with_kind_of_data(asked), config, tokenizer, device, trained)
    predict, settings = MemoryPredictor(config, device, world), settle(asked, config, device, world)
    with suppress(UserError):  # the file, or its tokenizer, may be only on the machine that the plan is for
        predict.examples = Examples.of(read_hellaswag(settings, tokenizer, config))
    settings, ranked = memory.fit(settings, predict)
    prediction = predict(settings)
    print(f"{describe_model(settings, config)}\n{device.name}, {settings.dtype}, each of {world} rank(s): ", end="")
    print(f"{settings.batch_size} x {settings.sequence_length} tokens x {settings.micro_steps(world)} micro-batches")
    if device.where.type == "meta" and "dtype" not in settings.given:
        print("assuming an A100 or newer; for a card without bfloat16, such as a T4, add --dtype float32")
    print(memory.describe(vars(settings)), *_table(prediction, settings), sep="\n")
    if settings.optimizer == "muon" and not settings.inference_only:
        other = predict(replace(settings, optimizer="adamw")).peak
        print("\nMuon keeps one moment for the blocks' matrices.", end=" ")
        print(f"With --optimizer adamw, the moments take {size(other.parts[_MOMENTS])}, of {size(other.total)}")
    if prediction.remark:
        print(f"\n{prediction.remark}")
    if settings.memory_budget:
        print(f"\nfastest within {size(settings.memory_budget)}, by a rough model of time:\n   needs    time")
        for candidate in ranked[:8]:
            needs, time = size(candidate.prediction.needed), candidate.seconds / ranked[0].seconds
            print(f"{needs:>9} {time:6.3f}x  {memory.describe(candidate.flags)}")
        print(f"\n{_command(settings, world)}")

    if settings.plan_measure and (world > 1 or device.where.type == "meta" or settings.inference_only):
        raise UserError("--plan_measure 1 runs real training steps on one rank; drop it, or plan for this machine")
    measured = _measure(config, settings, device) if settings.plan_measure else {}
    if measured:
        print(f"\nmeasured peak of tensors: {size(max(measured.values()))}")
    try:
        _write(settings, prediction, ranked, measured, world)
    except OSError as error:
        raise UserError(f"cannot write the plan: {error}; give an --output_dir that you may write to") from error


def _table(prediction: Prediction, settings: Settings) -> list[str]:
    peak, moments = prediction.peak, "moments, with Muon" if settings.optimizer == "muon" else _MOMENTS
    lines = [f"\n{'':20}{'at the peak':>12}{'at its most':>14}"]
    for part in PARTS:
        most = max(moment.parts[part] for moment in prediction.timeline)
        title = {"working": "working buffers", "loss chunk": "logits", _MOMENTS: moments}.get(part, part)
        lines.append(f"{title:20}{size(peak.parts[part]):>12}{size(most):>14}")
    lines.append(f"{'peak':20}{size(peak.total):>12}    during {peak.name}")
    lines.append(f"{'allowance':20}{size(prediction.allowance):>12}    an estimate: runtime, workspaces, fragmentation")
    lines.append(f"{'needed':20}{size(prediction.needed):>12}")
    if prediction.offloaded:
        where, (inward, outward) = "on disk" if settings.offload == "disk" else "in host memory", prediction.moved
        lines.append(f"{where:20}{size(prediction.offloaded):>12}    {size(inward)} in, {size(outward)} out a step")
    return lines


def _command(settings: Settings, world: int) -> str:
    names = [name for name in flags.DEFAULTS if name in settings.given - _ABOUT_THE_PLAN - {*memory.KNOBS}]
    names += [name for name in ("total_batch_size", "dtype") if name not in names]  # the plan holds only with these
    program = "-m llmpy" if INSTALLED else "train_gpt2.py"
    given = shlex.join(word for name in names for word in (f"--{name}", flags.spelt(getattr(settings, name))))
    return f"torchrun --nproc-per-node {world} {program} {given} {memory.describe(vars(settings))}"


def _measure(config: Config, settings: Settings, device: Device) -> dict[str, int]:
    batch = torch.zeros(settings.batch_size, settings.sequence_length + 1, dtype=torch.long)
    with (
        machine.matmul_precision(machine.precision_for(device, settings.tensorcores)),
        Tracker(device.where) as tracker,
    ):
        model = build_model(config, settings, Ranks(device), Stored(master=None))  # values make no difference
        model.clock = tracker
        with closing(model.store):
            for _ in range(2):  # the second is like all that follow
                train_gpt2.train_step(model, [batch] * settings.micro_steps(1), 0.0)
    return tracker.peaks


def _write(
    settings: Settings, prediction: Prediction, ranked: list[Candidate], measured: dict[str, int], world: int
) -> None:
    folder, peak = Path(settings.output_dir), prediction.peak
    if not settings.output_dir:
        print("\nwith --output_dir, this also writes plan.json and draws memory.png")
        return
    document = {"version": VERSION, "peak_bytes": peak.total, "peak_at": peak.name, "parts": peak.parts}
    document |= {"allowance_bytes": prediction.allowance, "offloaded_bytes": prediction.offloaded}
    document |= {"moved_bytes": prediction.moved, "flags": {name: getattr(settings, name) for name in memory.KNOBS}}
    document |= {"command": _command(settings, world), "measured_peak_bytes": max(measured.values(), default=None)}
    document["candidates"] = [{"flags": c.flags, "peak_bytes": c.prediction.peak.total} for c in ranked[:8]]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plan.json").write_text(json.dumps(document, indent=2))
    try:
        B, T = settings.batch_size, settings.sequence_length
        title = f"{settings.model}, {B} x {T}, {settings.dtype}, --recompute {settings.recompute}"
        draw(prediction, measured, title).savefig(folder / "memory.png")
        print(f"\nwrote {folder / 'plan.json'} and {folder / 'memory.png'}")
    except UserError as error:
        warn(f"wrote plan.json but no memory.png: {error}")


def draw(prediction: Prediction, measured: dict[str, int], title: str) -> Any:
    figure, names = new_figure(9, 4.5), [moment.name for moment in prediction.timeline]
    axes, below = figure.subplots(), [0.0] * len(names)
    unit, scale = ("GB", 1e9) if prediction.peak.total > 1e9 else ("MB", 1e6)
    for i, part in enumerate(PARTS):
        if any(heights := [moment.parts[part] / scale for moment in prediction.timeline]):
            axes.bar(range(len(names)), heights, 1.0, below, label=part, color=f"C{i}", alpha=0.8)
            below = [a + b for a, b in zip(below, heights)]
    if measured:
        axes.plot([measured[name] / scale for name in names], "k.-", linewidth=1, label="measured")
    L = names.index("loss")
    ticks = {L // 2: "forward", L: "loss"} | (
        {L + 1 + L // 2: "backward", 2 * L + 2: "update"} if names[L + 1 :] else {}
    )
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(title=title, ylabel=f"tensors, {unit}", xlabel="one step, a bar for each block", xmargin=0)
    figure.legend(loc="outside right center", reverse=True)
    return figure


def new_figure(width: float, height: float) -> Any:
    """A figure from matplotlib, which is optional. It needs no screen."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UserError("drawing needs matplotlib; run pip install matplotlib") from error
    return Figure(figsize=(width, height), dpi=100, layout="constrained")
