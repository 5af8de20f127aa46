"""A program written against 4f80e46, which prints what it finds. Never edit it to suit a later release.

Run in that checkout, with an empty folder as its argument, it gave program.json.
"""

import io
import json
import sys
from argparse import Namespace
from contextlib import ExitStack, closing, redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import dist
import kernels
import llmpy.planner
import profile_utils
import train_gpt2
from llmpy import checkpoint, data, evaluate, flags, flops, jobs, kernel_set, llmc, offload, plan, run_folder, sample
from llmpy import device as devices
from llmpy import settings as defaults
from llmpy.chunks import Layout, Store
from llmpy.config import PRESETS, Config
from llmpy.errors import UserError, exit_status
from llmpy.kernel_check import Case, check
from llmpy.log import Log
from llmpy.memory import Predictor
from llmpy.memory_tracker import Tracker
from llmpy.signals import stop_requests
from llmpy.tiers import check_room

SMALL = "--device cpu --n_layer 2 --n_head 2 --n_embd 16 --batch_size 4 --sequence_length 8 --peak_tflops 1"
CPU = devices.Device(torch.device("cpu"))
BATCH = torch.arange(36).view(4, 9) * 7 % 100


def by_hand(options):
    args = flags.parse(f"{SMALL} {options}".split())
    config = defaults.preset_config(args)
    defaults.resolve(args, config, CPU, 1)
    model = train_gpt2.build_model(config, args, dist.Ranks(CPU, args.overlap, args.zero_stage))
    with closing(model.store):
        empty = not model.store.fetch(0, "forward").w.qkvw.any()
        model.store.load(master=partial(train_gpt2.initialize, config, 3))
        steps = [train_gpt2.train_step(model, [BATCH], 0.01, weight_decay=0.1).tolist() for _ in range(3)]
    return [empty, args.n_layer, args.tokenizer, args.learning_rate, args.val_loss_every, model.k.chosen["gelu"], steps]


def from_parts(folder, offloaded):
    """With our own kernels.py, in which GELU is ReLU."""
    config, args = Config(3, 2, 16, 100), Namespace(dtype="float64", kernels="plain", flash=1, compile=0)
    spec = SimpleNamespace(**vars(kernels) | {"gelu_forward": torch.relu})
    k, clock, stalls = kernel_set.choose(spec, config, CPU, args), profile_utils.Clock(CPU), []
    common = [Layout(shapes) for shapes in train_gpt2.parameter_shapes(config)], CPU, torch.float64
    common += lambda x: 4 * k.sum_of_squares(x), True

    def aside(phase):
        stalls.append(phase)
        return clock.aside(phase)

    store = offload.OffloadStore(*common, tier="disk", folder=folder, slots=2, aside=aside) if offloaded else None
    store = store or Store(*common)
    model = train_gpt2.Model(config, store, k, dist.Ranks(CPU), clock, torch.zeros((), dtype=torch.float64), 0, 0)
    with closing(store):
        store.load(master=partial(train_gpt2.initialize, config, 0))
        numbers = train_gpt2.train_step(model, [BATCH], 0.01).tolist()
    wrong = check("gelu", k, kernels, Case(config, 2, 3, torch.float64, CPU.where))
    return [numbers, bool(stalls), wrong[:20], kernel_set.expected(config, CPU, args)["gelu"]]


def own_loop(folder, shard, options):
    """The trainer's loop, written again with its parts, and with our own forward pass."""
    (folder / "h.jsonl").write_text(json.dumps({"ctx": "ab", "endings": ["c", "dd", "e", "f"], "label": 1}))
    options += f" --input_bin {shard} --input_val_bin {shard} --hellaswag {folder / 'h.jsonl'} --sample_tokens 5"
    args, found, calls = flags.parse(f"{SMALL} {options} --output_dir {folder / 'run'}".split()), [], []

    def forward(*args, **kwargs):
        calls.append(1)
        return train_gpt2.forward(*args, **kwargs)

    with ExitStack() as stack:
        ranks = stack.enter_context(dist.join(args.device, args.timeout))
        found.append(bool(run_folder.starting_point(args)))
        job = jobs.prepare(args, ranks, train_gpt2.memory_predictor)
        stack.enter_context(run_folder.claim(args, job.step, ranks))
        signals = stack.enter_context(stop_requests())
        log, model = Log(args, job.config, ranks), train_gpt2.build_model(job.config, args, ranks)
        log.prediction(job.memory)
        log.banner(job, model)
        model.store.load(**job.fills or {"master": partial(train_gpt2.initialize, job.config, args.seed)})
        model.t += job.updates
        llmc.write_tensors(model, job.train.first_batch(2), args, forward, train_gpt2.forward_backward)
        metrics, losses = profile_utils.Metrics(model.clock), lambda batch: 2 * train_gpt2.token_losses(model, batch)
        for step in range(job.step + 1, args.num_iterations + 1):
            model.clock.start()
            numbers = train_gpt2.train_step(model, job.next_batches(args, ranks), 0.01)
            metrics.push(step, 0.01, numbers, ranks.vote(bool(signals)))
            log.steps(metrics.read())
            found += [numbers.tolist(), sorted(jobs.due(args, step)), log.stop, log.skipped, log.worth_saving(step)]
        found += [
            evaluate.validation_loss(losses, job.val, args, ranks),
            job.hellaswag.scores(losses, 2, ranks).tolist(),
        ]
        found += [job.hellaswag.accuracy(losses, 2, ranks), sample.continue_prompt(model, forward, job, args)]
        found += [sample.generate(model, forward, [1, 2], 4, temperature=0), len(calls), jobs.data_name(args)[:11]]
        saved = checkpoint.examine(job.save(model, args, step))
        found += [saved.path.name, saved.state["position"], sorted(saved.fills(257)), saved.state["settings"]["seed"]]
        try:
            log.steps(profile_utils.Record(i, 0, 1, 0, float("nan"), True, 1) for i in range(20, 40))
        except UserError as error:
            found += [str(error)[:46], log.stop, log.skipped, log.worth_saving(1)]
    return found


def planning(folder):
    config, gpu = Config(*PRESETS["d12"]), devices.absent_gpu()
    options = "--model d12 --sequence_length 1024 --total_batch_size 16384 --memory_budget 5GB --kernels fused"
    args = flags.parse(options.split())
    defaults.resolve(args, config, gpu, 2)
    predict = train_gpt2.memory_predictor(config, gpu, 2)
    ranked = llmpy.planner.fit(args, predict)
    saves_little = Predictor(config, train_gpt2.parameter_shapes, lambda config, level: {"x1": 1}, gpu, 2)
    found = [bool(gpu.cuda), llmpy.planner.describe(vars(args)), ranked[0].flags, predict.layouts(args)[0].size]
    found += [predict(args).peak.parts["saved activations"], saves_little(args).peak.parts["saved activations"]]
    found += [llmpy.planner.candidates(args, saves_little)[0].flags, offload.slot_count(args, 12)]
    found += [flops.per_token(config, 64), flops.peak(CPU, flags.parse(SMALL.split())), check_room(args, 1, 1, CPU)]

    args, steps = flags.parse(f"{SMALL} --plan 1 --plan_measure 1 --output_dir {folder / 'plan'}".split()), []

    def build(config, device):
        return train_gpt2.build_model(config, args, dist.Ranks(device))

    plan.show(args, train_gpt2.memory_predictor, build, lambda *a: steps.append(train_gpt2.train_step(*a)))
    with Tracker(CPU.where) as tracker:
        tracker.mark("all")
        torch.zeros(10)
    return [*found, len(steps), json.loads((folder / "plan/plan.json").read_text())["flags"], tracker.peaks]


def main(folder):
    shard = folder / "tokens.bin"
    shard.write_bytes(data.shard_header(900) + (np.arange(900) ** 2 % 97).astype("<u2").tobytes())
    found = {"by hand": [by_hand(options) for options in ("", "--kernels plain --offload cpu")]}
    found["from parts"] = [from_parts(folder, offloaded) for offloaded in (False, True)]
    found["own loop"] = [own_loop(folder, shard, f"--resume 1 --num_iterations {steps}") for steps in (2, 3)]
    found["planning"] = planning(folder)
    command = f"{SMALL} --input_bin {shard} --num_iterations 5 --output_dir {folder / 'main'}"
    found["main"] = [train_gpt2.main(command.split()), exit_status(lambda: flags.parse(["--no_such_flag"]))]
    found["main"] += [json.loads(line)["loss"] for line in (folder / "main/metrics.jsonl").read_text().splitlines()]
    return found


if __name__ == "__main__":
    with redirect_stdout(io.StringIO()):
        result = main(Path(sys.argv[1]))
    print("{", ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in result.items()), "}", sep="\n")
