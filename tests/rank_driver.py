"""One rank of a test job: python -m tests.rank_driver SCENARIO FLAGS. The scenario says what goes wrong."""

import importlib
import os
import random
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as c10d

import dist
import train_gpt2
from llmpy import inference
from llmpy.data import inputs, tokens
from tests import fake_cuda
from tests.helpers import run, tensors

RANK = int(os.environ["RANK"])
real_step, real_tokenize, real_scores = train_gpt2.train_step, tokens.tokenize, inference.HellaSwag.scores


def step(scenario, model, *args):
    step.count += 1
    kernels = model.k
    if RANK == 1 and step.count == 3:
        if scenario == "poison":
            model.k = kernels.replace(gelu_backward=lambda dout, x, db: dout * torch.nan)
        if scenario in ("SIGKILL", "SIGSTOP", "SIGTERM"):
            os.kill(os.getpid(), getattr(signal, scenario))
    before = tensors(model, "weights") if scenario == "poison" else None
    numbers = real_step(model, *args)
    model.k = kernels
    flat = torch.cat([t.flatten() for t in tensors(model, "weights").values()])
    assert all(torch.equal(flat, theirs) for theirs in model.ranks.gather(flat[None])), "the ranks' weights differ"
    if before and step.count == 3:
        torch.testing.assert_close(tensors(model, "weights"), before, rtol=0, atol=0)
    return numbers


def slow_tokenize(*args):
    print("tokenizing slowly", flush=True)
    time.sleep(8)
    return real_tokenize(*args)


def panic(*args):
    """What a library written in Rust raises is not an Exception."""
    raise type("PanicException", (BaseException,), {})("stack overflow")


def signalling_pick(*args):
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return 0


def checked_scores(self, model, *how):
    alone = replace(model, ranks=dist.Ranks(replace(model.ranks.device), alone=True))
    scores = real_scores(self, model, *how)
    torch.testing.assert_close(scores, real_scores(self, alone, 1))
    return scores


def main(scenario, *runs):
    """Several runs share one process group, which saves starting Python for each."""
    step.count = 0
    train_gpt2.train_step = lambda *args: step(scenario, *args)
    with ExitStack() as stack:
        if scenario == "slow":
            tokens.tokenize = slow_tokenize
        if scenario == "panic" and RANK == 1:
            inputs.tokenize_once = panic
        if scenario == "late":
            inference.Sampling.pick = signalling_pick
        if scenario == "scores":
            inference.HellaSwag.scores = checked_scores
        if scenario == "cuda":
            gpu = stack.enter_context(fake_cuda.gpu())
            gpu.cuda.atomics = random.Random(RANK)  # each rank's own order, so that sums differ in their last bits
            dist.choose_device = lambda *_: gpu
        if len(runs) > 1:
            importlib.import_module("torch.distributed.nn")  # first, as in dist.join: or the exit may abort
            c10d.init_process_group("gloo")
            stack.callback(c10d.destroy_process_group)
            stack.enter_context(mock.patch.object(dist.c10d, "destroy_process_group"))
        status = max(run(options.replace("{rank}", str(RANK))) for options in runs)
    assert not c10d.is_initialized()
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
