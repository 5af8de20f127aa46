"""A program written against e86acbd, which prints what it finds. Never edit it to suit a later release.

Run in that checkout, with an empty folder as its argument, it gave program.json.
"""

import io
import json
import sys
from contextlib import closing, redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import dist
import kernels
import llmpy
import llmpy.hf_model
import train_gpt2
from llmpy import (
    checkpoints,
    data,
    flags,
    fused,
    inference,
    llmc,
    machine,
    memory,
    offload,
    plan,
    settings,
    text,
    twins,
)
from llmpy.log import RunLog
from llmpy.tokenizer import BYTE_VOCAB, Tokenizer, tokenizer_for
from train_gpt2 import LIMITS, MAX_SKIPPED, Config, Run, Schedule

SMALL = {"device": "cpu", "n_layer": 2, "n_head": 2, "n_embd": 16, "batch_size": 4, "sequence_length": 8}
CONFIG = Config(L=2, NH=2, C=16, V=BYTE_VOCAB)
BATCH = torch.arange(36).view(4, 9) * 7 % 100


def refusal(work):
    try:
        work()
    except dist.UserError:
        return "refused"
    return "accepted"


class Counting(Run):
    def __init__(self):
        self.events = []

    def batches(self, step):
        return [(BATCH + step) % 100]

    def log(self, record):
        self.events.append(record.loss)

    def validate(self, model, step):
        self.events.append(train_gpt2.token_losses(model, BATCH).mean().item())

    def save(self, model, step):
        self.events.append(f"save {step}")


def four_files():
    found = []
    for optimizer in "adamw", "muon":
        run, schedule = Counting(), Schedule(4, 0.01, 1, val_loss_every=2, checkpoint_every=3, schedule="linear")
        metrics = train_gpt2.train(train_gpt2.new_model(CONFIG, 1, optimizer=optimizer), run, schedule)
        found += [*run.events, metrics.step, metrics.skipped]
    broken = train_gpt2.new_model(CONFIG, k=kernels.Kernels().replace(gelu_backward=lambda dout, x, db: dout / 0))
    found += [refusal(lambda: train_gpt2.train(broken, Counting(), Schedule(2 * MAX_SKIPPED, 0.01)))]

    model, saved = train_gpt2.new_model(CONFIG), []
    found += [model.store.fetch(0, "forward").grad is None, train_gpt2.Chunk(model.store.layouts[0]).m is None]
    lnf = train_gpt2.forward(model, BATCH[:, :-1], saved)
    dlnf = torch.empty_like(lnf)
    found += [train_gpt2.chunked_loss(model, lnf, BATCH[:, 1:], dlnf).mean(1).tolist(), sorted(vars(saved[-1]))]
    train_gpt2.backward(model, dlnf, BATCH[:, :-1], saved, False)
    layout = train_gpt2.Layout(train_gpt2.parameter_shapes(CONFIG)[0], rank=1, world=2)
    found += [model.store.squared_norm().sqrt().item() / 32, layout.share.start, layout.shard_size, LIMITS["L"]]
    return [*found, refusal(lambda: CONFIG.check("mine")), refusal(lambda: replace(CONFIG, L=5000).check("mine"))]


def devices():
    with dist.join("cpu", 60) as ranks:
        found, device = [ranks.together(lambda: 7)], ranks.device
        device.moves = []
        with device.tidying(lambda: found.append("tidied")), device.move("a copy", 8) as move:
            found.append(isinstance(move, dist.Move))
    return [*found, [(move.kind, move.nbytes) for move in device.moves]]


def from_python(folder, shard):
    model = llmpy.train(**SMALL, input_bin=shard, num_iterations=5, peak_tflops=1, sample_every=0, optimizer="muon")
    found = [model.window, model.settings.schedule, model.muon_lr_factor, model.settings.for_the_loop.lr(2)]
    found += [train_gpt2.train_step(model, [BATCH], 0.01).tolist(), llmpy.generate(model, "ab", 5, temperature=0)]
    found += [llmpy.gradient(model, "fcw", 1).norm().item(), llmpy.activations(model, BATCH, 0).gelu.mean().item()]
    path = llmpy.save(model, folder / "saved")
    again = llmpy.load(path, device="cpu", kernels="plain")
    found += [path.name, llmpy.weight(again, "wte").equal(llmpy.weight(model, "wte")), again.tokenizer.eot]
    source = llmpy.hf_model.Source(str(path))
    found += [source.repo == str(path), source.config == model.config, source.window, source.edits]
    found += [[x.name for x in checkpoints.in_folder(folder / "saved")], checkpoints.holds_a_run(folder / "saved")]
    return [*found, checkpoints.starting_point(str(folder / "saved"), 1, 0).state["updates"]]


def from_parts(folder):
    (folder / "a.csv").write_text("id,q,a\n" + "".join(f"{i},Why {i}?,Because {i * i}.\n" for i in range(30)))
    tokenizer = Tokenizer(tokenizer_for(CONFIG.V))
    shard = text.tokenize_once([folder / "a.csv"], tokenizer, "utf-8", "text", template="{q} {a}")
    dataset, ranks = data.Dataset([shard], 8, CONFIG.V, seed=1), dist.Ranks(dist.choose_device("cpu"))
    asked = flags.from_keywords(**SMALL, offload="cpu", output_dir=folder / "parts", num_iterations=2)
    chosen = settings.settle(asked, settings.preset_shape(asked), ranks.device, 1)
    k = twins.choose(CONFIG, ranks.device, chosen, 8)
    layouts = train_gpt2.chunk_layouts(CONFIG, ranks)
    store = offload.OffloadedStore(layouts, ranks.device, torch.float32, k, True, chosen)
    model = train_gpt2.new_model(CONFIG, 3, ranks, k=k, store=store)
    prediction = memory.MemoryPredictor(CONFIG, ranks.device, 1)(chosen)
    found = [dataset.fingerprint, k.chosen["gelu"], k.gelu_forward is fused.gelu_forward]
    found += [prediction.peak.parts["weights"], prediction.remark]
    found += [twins.functions("gelu", "plain")["gelu_forward"] is kernels.gelu_forward]
    with closing(store), checkpoints.claim(chosen, 0, ranks):
        log = RunLog(chosen, CONFIG, ranks, None)
        log.prediction(prediction)
        log.introduce(model, dataset, None, 0)
        found += [train_gpt2.train_step(model, dataset.micro_batches(0, 4, 2), 0.01).tolist()]
        log.validation(1, loss := inference.validation_loss(model, dataset, 64, 4))
        found += [loss, inference.next_tokens(model, [1, 2], 4, temperature=0)]
        found += [inference.continue_text(model, tokenizer, "Why", 3, 0, 0, 0, 8)]
        found += [checkpoints.save(model, chosen, 1, 8, {}, position=4, data=dataset.fingerprint).name]
        llmc.export(model, BATCH, "tiny", tokenizer, folder)
    found += [llmc.Source(folder / "gpt2_tiny.bin").config == CONFIG, machine.count_parameters(CONFIG)]
    return [*found, checkpoints.on_rank_0(ranks, lambda: "done", "it failed", "try again")]


def planning():
    options = "--model d12 --device cuda --sequence_length 1024 --total_batch_size 16384 --kernels fused"
    chosen = plan.explain(flags.parse(f"{options} --memory_budget 5GB --plan 1".split()))
    return [memory.describe(vars(chosen)), twins.expected(Config(12, 12, 768), machine.DescribedGpu(), chosen, 1024)]


def main(folder):
    shard = folder / "tokens.bin"
    shard.write_bytes(data.shard_header(900) + (np.arange(900) ** 2 % 97).astype("<u2").tobytes())
    found = {"four files": four_files(), "devices": devices(), "from Python": from_python(folder, shard)}
    return found | {"from parts": from_parts(folder), "planning": planning()}


if __name__ == "__main__":
    with redirect_stdout(io.StringIO()):
        result = main(Path(sys.argv[1]))
    print("{", ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in result.items()), "}", sep="\n")
