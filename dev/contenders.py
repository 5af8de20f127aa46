"""The trainers that the benchmarks compare. Each lives in a process of its own and takes a step when told to.

Separate processes keep memory and allocator settings apart; stepping them in turn gives them the same weather.
"""

import importlib.util
import json
import math
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

import dist
import train_gpt2
from llmpy import data, flags, machine
from llmpy.architectures.loading import config_class
from llmpy.data import id_dtype
from llmpy.settings import resolve
from train_gpt2 import GPT2_VOCAB, Config

ROOT = Path(__file__).resolve().parent.parent
WARMUP = 2  # steps that are run and not counted


def text_like(*shape: int, V: int = GPT2_VOCAB, seed: int = 0) -> torch.Tensor:
    """Token ids that repeat as those of text do: by Zipf's law, the nth commonest comes up 1/n as often as the first.

    Uniform ones would hide a kernel that is slow on repeats.
    """
    weights, generator = 1 / torch.arange(1, V + 1), torch.Generator().manual_seed(seed)
    return torch.multinomial(weights, math.prod(shape), replacement=True, generator=generator).view(shape)


def write_shard(path: Path, count: int, V: int = GPT2_VOCAB) -> None:
    tokens = text_like(count, V=V).numpy().astype(id_dtype(V))
    path.write_bytes(data.header(*data.SHARD_KINDS[id_dtype(V)], count) + tokens.tobytes())


def default_dtype(device: dist.Device) -> str:
    return "bfloat16" if device.capability >= (8, 0) else "float32"


def is_emulated(device: dist.Device, dtype: str) -> bool:
    """Whether this is a CPU that has no instructions for matmuls in this dtype."""
    return device.name == "cpu" and dtype != "float32" and not machine.cpu_is_fast_in(dtype)


def cached_share() -> float:
    """The fraction of this process's file reads that came from the page cache. Linux only."""
    path = Path("/proc/self/io")
    counts = dict(re.findall(r"(\w+): (\d+)", path.read_text() if path.exists() else ""))
    return max(0, 1 - int(counts.get("read_bytes", 0)) / max(int(counts.get("rchar", 0)), 1))


@dataclass
class Workload:
    L: int
    NH: int
    C: int
    B: int
    T: int
    device: str = "cpu"
    micro_steps: int = 1
    dtype: str = ""  # for llm.py and for the rivals' autocast. Empty means the device's default
    as_llama: dict[str, Any] = field(default_factory=dict)  # the other fields of a Llama's Config. Empty for GPT-2
    answers: bool = False  # padded conversations, in which a quarter of all the positions are scored
    lora: int = 0  # the rank of every trainer's adapters; 0 trains all the weights

    @property
    def tokens(self) -> int:
        return self.B * self.T * self.micro_steps

    @property
    def config(self) -> Config:
        cls = config_class("llama" if self.as_llama else "gpt2", self.as_llama)
        return cls(self.L, self.NH, self.C, **self.as_llama)

    def batches(self, seed: int = 0) -> list[torch.Tensor]:
        return list(text_like(self.micro_steps, self.B, self.T + 1, V=self.config.V, seed=seed))

    def mask(self) -> torch.Tensor:
        """(B, T). The rows' lengths fall evenly from T to T / 2, and the last T / 4 targets of each are its answer."""
        ends, positions = torch.linspace(self.T, self.T // 2, self.B).long()[:, None], torch.arange(self.T)
        return (ends - self.T // 4 <= positions) & (positions < ends)


def build(work: Workload, extra: list[str], ranks: dist.Ranks | None = None) -> train_gpt2.Model:
    """Our model, and the process, as `train_gpt2.py --model d12` with this shape and these flags would make them."""
    from llmpy.run import build_model  # here, so that what it imports does not count in a rival's memory

    ranks = ranks or dist.Ranks(dist.choose_device(work.device))
    shape = f"--model d12 --n_layer {work.L} --n_head {work.NH} --n_embd {work.C} --seed 0 --lora {work.lora}"
    dtype = ["--dtype", work.dtype] if work.dtype else []
    asked = flags.parse(f"{shape} --batch_size {work.B} --sequence_length {work.T}".split() + dtype + extra)
    settings = resolve(asked, work.config, ranks.device, ranks.world)
    torch.set_float32_matmul_precision("high" if ranks.device.is_cuda and settings.tensorcores else "highest")
    model = build_model(work.config, settings, ranks)
    machine.reuse_freed_memory()
    return model


def _ours(work: Workload, extra: list[str]) -> Callable[[], object]:
    if "item" in extra:  # the habit that we avoid: read the loss after every micro-batch
        real = train_gpt2.forward_backward

        def reading(*args: Any, **kwargs: Any) -> torch.Tensor:
            totals = real(*args, **kwargs)
            totals[0].item()
            return totals

        train_gpt2.forward_backward = reading
    model = build(work, [word for word in extra if word != "item"])
    batches = [(batch, work.mask()) if work.answers else batch for batch in work.batches()]
    return lambda: train_gpt2.train_step(model, batches, 1e-4, 0.1)


def autograd_step(model: Any, loss_of: Callable[..., Any], work: Workload, where: torch.device) -> Callable[[], None]:
    """The usual well-tuned loop: fused AdamW, gradients set to None, no .item(), and autocast for bf16."""
    from dev.oracle import adamw

    optimizer = adamw(model, 1e-4, 0.1, fused=True)
    ignored = ~work.mask() & work.answers  # cross_entropy ignores a target of -100
    batches = [
        (x[:, :-1].contiguous().to(where), x[:, 1:].masked_fill(ignored, -100).to(where)) for x in work.batches()
    ]
    device = dist.Device(where, torch.cuda if where.type == "cuda" else None)
    bf16 = (work.dtype or default_dtype(device)) == "bfloat16"
    torch.set_float32_matmul_precision("high" if where.type == "cuda" else "highest")

    def step() -> None:
        for tokens, targets in batches:
            with torch.autocast(where.type, torch.bfloat16, enabled=bf16):
                loss = loss_of(tokens, targets)
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _autograd(work: Workload, extra: list[str]) -> Callable[[], object]:
    from dev.oracle import GPT2

    if work.as_llama or work.lora:
        raise SystemExit('error: "autograd" is a plain GPT-2; the rival for a Llama or for LoRA is "transformers"')
    model = GPT2(work.L, work.NH, work.C, work.config.Vp).to(work.device)
    return autograd_step(model, torch.compile(model) if "compiled" in extra else model, work, torch.device(work.device))


def _transformers(work: Workload, extra: list[str]) -> Callable[[], object]:
    import dev.oracle  # noqa: F401  (found while the checkout is still on the path)
    from llmpy.formats import huggingface  # here, so that it does not count in the other rivals' memory

    sys.path = [entry for entry in sys.path if Path(entry).resolve() != ROOT]  # our kernels.py would shadow its own
    del sys.modules["kernels"]
    from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

    # Compiled, "sdpa" gets a T x T mask and copies of the keys and values, which rules out flash attention.
    # transformers makes no mask for a name that it does not know, so this is the same function, as it runs eagerly.
    AttentionInterface.register("causal", AttentionInterface()["sdpa"])
    files = huggingface.model_files(work.config, work.T, {}, None)
    options = json.loads(files["config.json"]) | {"use_cache": False}
    options |= {} if work.as_llama else {"activation_function": "gelu_pytorch_tanh"}  # the fused form
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**options), attn_implementation="causal")
    if work.lora:
        if not importlib.util.find_spec("peft"):
            raise SystemExit("error: the rival for LoRA is transformers with peft; run pip install peft")
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=work.lora, lora_alpha=work.lora, target_modules="all-linear"))
    model = model.to(work.device).train()

    def loss_of(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(x).logits.flatten(0, 1), y.flatten())

    chosen = torch.compile(loss_of) if "compiled" in extra else loss_of
    return autograd_step(model, chosen, work, torch.device(work.device))


_KINDS = {"llm.py": _ours, "autograd": _autograd, "transformers": _transformers}
_NAMES = 'Write "llm.py" with its flags, or "autograd" or "transformers" with the optional words "compiled" and "reuse"'


def _serve(name: str, work: Workload) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    kind, *extra = name.split()
    if kind not in _KINDS or (kind != "llm.py" and set(extra) - {"compiled", "reuse"}):
        raise SystemExit(f'error: "{name}" is not a trainer. {_NAMES}')
    cuda = dist.choose_device(work.device).cuda  # makes it the current GPU, which is the one that is waited for below
    step = _KINDS[kind](work, extra)
    if "reuse" in extra:  # as ours does it: only now, so that what building the model needed has been given back
        machine.reuse_freed_memory()
    repeats = 1
    for _ in sys.stdin:
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        if cuda:
            torch.cuda.synchronize()
        seconds = (time.perf_counter() - start) / repeats
        repeats = max(1, min(10, round(1 / seconds)))  # short steps run back to back, as they do in training
        peak = torch.cuda.max_memory_allocated() if cuda else machine.peak_resident()
        print(json.dumps([seconds, peak, cached_share()]), file=answers, flush=True)


@dataclass
class Result:
    seconds: list[float]  # a step's time in each round
    peak_bytes: int  # resident memory of the process; on CUDA, allocated device memory
    cached: float = 1.0  # of the bytes that it read, the share that the page cache served


def race(names: list[str], work: Workload, rounds: int) -> dict[str, Result]:
    """Names are such as "llm.py --recompute 1", "autograd compiled" or "transformers". One that dies is left out.

    A rival whose name has the word "reuse" gets our allocator setting.
    """
    command = [sys.executable, "-m", "dev.contenders", json.dumps(asdict(work))]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    workers: dict[str, Any] = {name: subprocess.Popen([*command, name], **pipes) for name in names}
    results = {name: Result([], 0) for name in names}
    try:
        for round_ in range(-WARMUP, rounds):
            for name in list(results)[:: 1 if round_ % 2 else -1]:
                try:
                    print(file=workers[name].stdin, flush=True)
                    seconds, results[name].peak_bytes, results[name].cached = json.loads(
                        workers[name].stdout.readline()
                    )
                except (OSError, ValueError):
                    print(f"{name} failed (see above) and is left out")
                    del results[name]
                    continue
                if round_ >= 0:
                    results[name].seconds.append(seconds)
    finally:
        for worker in workers.values():
            worker.communicate()
    return results


if __name__ == "__main__":
    _serve(sys.argv[2], Workload(**json.loads(sys.argv[1])))
