"""plain.py against autograd and the trainer, and every other lesson against plain.py."""

import ast
import importlib
import re
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as c10d
from torch.testing._internal.distributed.fake_pg import FakeStore

import train_gpt2
from dev import oracle
from lessons import plain, ranks
from tests import book
from tests.helpers import ROOT, on_ranks, python
from tests.lesson_driver import DEFAULTS, NAMES, STEPS, VARIANTS, losses, odd_sizes, sized, watch

TEXT = open(plain.argparse.__file__, encoding="utf-8").read().encode()  # noqa: SIM115


def test_plain_has_the_gradients_and_updates_of_autograd():
    with sized(odd_sizes(2), torch.float64):
        seen = watch("plain")
        reference = oracle.GPT2(plain.L, plain.NH, plain.C, plain.V, plain.T)
        named = reference.by_llmc_name()
        for (l, name), p in named.items():
            p.data = plain.initialize(l)[name]
        optimizer = oracle.adamw(reference, plain.LR, plain.WEIGHT_DECAY)
        for step, (grads, loss) in enumerate(zip(seen["grads"], losses(seen["output"]), strict=True), 1):
            optimizer.zero_grad()
            expected = reference(*plain.get_batch(TEXT, step))
            expected.backward()
            optimizer.step()
            assert loss == pytest.approx(expected.item(), abs=1e-6)
            for (l, name), p in named.items():
                np.testing.assert_allclose(grads[l][name], p.grad, atol=1e-10 * p.grad.abs().max(), rtol=0)
    assert step == STEPS


def test_plain_has_the_losses_of_the_trainer():
    model = train_gpt2.new_model(train_gpt2.Config(plain.L, plain.NH, plain.C, plain.V, plain.T), seed=0)
    expected = []
    for step in range(1, STEPS + 1):
        tokens, targets = plain.get_batch(TEXT, step)
        batch = torch.cat([tokens, targets[:, -1:]], dim=1)
        expected.append(train_gpt2.train_step(model, [batch], plain.LR, plain.WEIGHT_DECAY, grad_clip=0)[0].item())
    output = watch("plain")["output"]
    assert losses(output) == pytest.approx(expected, abs=3e-6)
    held, formula, P = (int(n.replace(",", "")) for n in re.findall(r"\d+,[\d,]*\d", output))
    assert held == formula and sum(layout.used for layout in model.store.layouts) == P


def test_plain_writes_what_it_has_learnt(tmp_path, capsys, monkeypatch):
    (tmp_path / "text").write_text("añb\x1b" * 100, encoding="utf-8")
    monkeypatch.setattr(sys, "argv", ["plain", "--steps", "150", "--input_text", str(tmp_path / "text")])
    monkeypatch.setattr(plain, "LR", 1e-2)
    with sized(DEFAULTS | {"L": 1, "C": 16, "T": 8}, torch.float32):
        plain.main()
    assert capsys.readouterr().out.count("añb?") > 50


def test_the_text_as_people_save_it(tmp_path, capsys, monkeypatch):
    def read(content, *options):
        (tmp_path / "text").write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["plain", "--input_text", str(tmp_path / "text"), *options])
        return plain.read_options(plain.argparse.ArgumentParser())[1]

    text = "naïve\n" * 20
    assert read(text.replace("\n", "\r\n").encode("utf-8-sig")) == text.encode()
    assert plain.get_batch(read(b"x" * (plain.T + 1)), 1)[1].shape == (plain.B, plain.T)
    for content, options, message in [
        (text.encode("utf-16"), [], "in UTF-8"),
        (b"x" * plain.T, [], f"{plain.T + 1} bytes of text"),
        (text.encode(), ["--steps", "0"], "at least 1 step"),
        (b"", ["--input_text", str(tmp_path / "missing")], "No such file"),
    ]:
        with pytest.raises(SystemExit):
            read(content, *options)
        assert message in capsys.readouterr().err


def whole_gradients(lesson, parts, expected):
    """Yields ((l, name), gradient) for each whole copy of each gradient that the ranks' parts make up."""
    for l, table in expected.items():
        if lesson == "zero":
            ends = np.cumsum([x.size for x in table.values()])
            flat = np.concatenate([part[l] for part in parts])
            assert len(flat) == ends[-1]
            for (name, x), piece in zip(table.items(), np.split(flat, ends)):
                yield (l, name), piece.reshape(x.shape)
            continue
        for name in table:
            pieces = [part[l][name] for part in parts if name in part.get(l, {})]
            assert pieces if lesson == "pipeline" else len(pieces) == len(parts)
            if lesson == "tensor_parallel" and name.startswith("qkv"):
                yield (l, name), np.concatenate([np.split(piece, 3)[i] for i in range(3) for piece in pieces])
            elif lesson == "tensor_parallel" and name in ("fcw", "fcb", "wte", "attprojw", "fcprojw"):
                yield (l, name), np.concatenate(pieces, axis=int("proj" in name))
            else:
                assert all(np.array_equal(piece, pieces[0]) for piece in pieces), "the copies would drift apart"
                yield (l, name), pieces[0]


def textbook(variant, r, W, L, NH, C, V, B, T):
    """In fp32 values: what rank r sends in a step, and the weights, gradients and moments that it keeps."""
    N, block, ring = B * T, 12 * C * C + 13 * C, (W - 1) / W
    outer = (V + T + 2) * C
    P = L * block + outer
    if variant.startswith("zero"):
        stage = int(variant[-1])
        sent = ring * (3 * P - block - outer if stage == 3 else 2 * P)
        return sent, P / (W if stage == 3 else 1), P / (W if stage >= 2 else 1), 2 * P / W
    sent, held = 2 * ring * P, P
    if variant.startswith("tensor_parallel"):
        whole = L * 6 * C + (T + 2) * C
        loss = 2 * N * 3 if "divided" in variant else N * V + 2 * N
        sent, held = ring * (2 * (4 * L + 2) * N * C + loss), whole + (P - whole) / W
    if variant.startswith("pipeline"):
        first, last = r == 0, r == W - 1
        sent = (2 - first - last) * N * C + (first != last) * V * C
        held = L // W * block + (first or last) * V * C + first * T * C + last * 2 * C
    if variant.startswith("ring_attention") and W > 1:
        sent += L * 2 * N * C / W * (3 * (W - 1) + variant.endswith(" ring"))
    return sent, held, held, 2 * held


def check_counts(variant, everyone, sizes):
    W, output = len(everyone), everyone[0]["output"]
    rows = re.findall(r"^  \w.*?([\d,]+) +([\d,]+) = \S", output, re.M)
    assert len(rows) >= 5 and all(count == formula for count, formula in rows), output
    for r, seen in enumerate(everyone):
        counted = seen["counted"] | {"sent": seen["counted"].get("sent", 0)}
        sent, *held = (4 * values for values in textbook(variant, r, W, **sizes))
        assert re.search(rf"bytes, on rank [\d, ]*{r}.*\n  sent in a step +{round(sent):,} ", output)
        assert [counted[kind] for kind in ("weights", "gradients", "moments")] == pytest.approx(held, abs=0.01)
        # All else that is alive at the update: the batch, and two (N, C) that the loop names or gloo has yet to drop.
        spare = 8 * sizes["B"] * sizes["T"] * (2 + sizes["C"] / (1 if variant.startswith("tensor") else W))
        assert sum(held) <= seen["alive"] <= sum(held) + spare
        if sizes == DEFAULTS and seen["written"][-1]:  # the kernel's count also has gloo's headers
            assert 0.999 * sent <= seen["written"][-1] - seen["written"][-2] <= 1.02 * sent + 4096
    if variant.startswith("pipeline"):
        M = int(variant[-1]) if "micro_batches" in variant else sizes["B"]
        assert f"busy: {(W - 1) / M:.3f}. The formula: (W-1)/M = {(W - 1) / M:.3f}" in output
        for r, line in enumerate(re.findall(r"^rank \d  (.*)", output, re.M)):
            in_flight = np.cumsum([1 if event == "F" else -1 for event in re.findall("[FB]", line)])
            assert len(in_flight) == 2 * M and in_flight.max() == (M if "afab" in variant else min(M, W - r))
        assert r == W - 1


@pytest.mark.parametrize("W", [1, 2, 3, 4])
def test_every_variant_has_the_gradients_and_losses_of_plain_and_counts_that_fit(W, tmp_path):
    driver = f"-m tests.lesson_driver {tmp_path}"
    python(driver) if W == 1 else on_ranks(W, driver)
    found = [torch.load(tmp_path / f"{r}.pt", weights_only=False) for r in range(W)]
    sizes = odd_sizes(W) if W == 3 else DEFAULTS
    with sized(odd_sizes(W), torch.float64):
        exact = watch("plain")
    with sized(sizes, torch.float32):
        printed = losses(watch("plain")["output"])

    for variant in VARIANTS:
        print(variant)
        for step, expected in enumerate(exact["grads"]):
            parts = [rank["float64"][variant]["grads"][step] for rank in found]
            for (l, name), whole in whole_gradients(variant.split()[0], parts, expected):
                assert whole.dtype == np.float64 and whole.shape == expected[l][name].shape
                assert abs(whole - expected[l][name]).max() <= 1e-10 * abs(expected[l][name]).max(), (step, l, name)
        everyone = [rank["float32"][variant] for rank in found]
        assert losses(everyone[0]["output"]) == pytest.approx(printed, abs=3e-6)
        assert not any(seen["output"] for seen in everyone[1:])
        check_counts(variant, everyone, sizes)

    outputs = {variant: seen["output"] for variant, seen in found[0]["float32"].items()}
    for lesson, options, shown in book.lesson_runs(W):
        runs = [output for variant, output in outputs.items() if variant == f"{lesson} {options}"]
        assert [line for line in shown if line not in runs[0].splitlines()] == [], (lesson, options)


def test_a_lesson_as_the_book_launches_it():
    output = python(f"-m torch.distributed.run --standalone --nproc-per-node 2 -m lessons.zero --steps {STEPS}")
    assert losses(output) == pytest.approx(losses(watch("plain")["output"]), abs=3e-6)


def test_the_messages_are_as_the_book_shows():
    shown = book.shown_after("torchrun --nproc-per-node 3 -m lessons.ranks")
    assert shown in on_ranks(3, "-m lessons.ranks")


def test_ranks_that_do_not_divide_end_the_job_with_one_message():
    output = on_ranks(3, "-m lessons.pipeline", status=1)
    assert output.count("error: 4 blocks (L) do not divide among 3 ranks; give --nproc-per-node") == 1
    assert "| loss" not in output


@pytest.fixture
def pretend():
    """Makes this process one rank of several, whose messages go nowhere."""
    yield lambda rank, world: c10d.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    if c10d.is_initialized():
        c10d.destroy_process_group()


@pytest.mark.parametrize(
    "lesson, size",
    [(name, size) for name, sizes in zip(NAMES, ["B C", "B C", "NH V", "L", "T"]) for size in sizes.split()],
)
def test_each_size_that_must_divide_is_named(lesson, size, pretend, capsys):
    pretend(0, 3)
    sizes = odd_sizes(3) | {size: 4}
    with sized(sizes, torch.float32), pytest.raises(SystemExit, match="1"):
        watch(lesson)
    assert f"({size}) do not divide among 3 ranks" in capsys.readouterr().err


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_makes_every_tensor_on_the_default_device(variant, pretend, monkeypatch):
    """A tensor left on the CPU fails beside one on `meta`, as it would beside one on a GPU."""
    name, *options = variant.split()
    sent = []
    monkeypatch.setattr(
        ranks, "start_exchange", lambda send, receive: sent.extend([*send.values(), *receive.values()]) or []
    )
    monkeypatch.setattr(ranks, "start_all_reduce", lambda x, op=None: sent.append(x) or [])
    monkeypatch.setattr(ranks, "start_all_gather", lambda *tensors: sent.extend(tensors) or [])
    monkeypatch.setattr(sys, "argv", [name, "--steps", "1", *options])
    for rank in (0, 1) if name == "pipeline" else (1,):
        pretend(rank, 2)
        with (
            sized(odd_sizes(2) | {"L": 2, "B": 2}, torch.float32),
            mock.patch.multiple(
                ranks, join=mock.DEFAULT, log=mock.DEFAULT, report=mock.Mock(side_effect=StopIteration)
            ),
            mock.patch.object(torch.Tensor, "__format__", lambda *_: ""),
            torch.device("meta"),
            pytest.raises(StopIteration),
        ):
            importlib.import_module(f"lessons.{name}").main()
        c10d.destroy_process_group()
    assert sent and all(x.is_meta and x.is_contiguous() for x in sent)  # NCCL takes nothing else


@pytest.mark.parametrize("cards, backend", [(2, "nccl"), (1, "gloo")])
def test_gpus_are_used_if_there_is_one_for_each_rank(cards, backend, monkeypatch, capsys):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: cards, set_device=mock.Mock()),
        mock.patch.object(torch, "set_default_device"),
        mock.patch.multiple(ranks, c10d=mock.Mock(), connect=mock.Mock(), rank=lambda: 0, world=lambda: 2),
    ):
        ranks.join()
        gpu = torch.device("cuda", 1) if backend == "nccl" else None
        ranks.c10d.init_process_group.assert_called_once_with(backend, device_id=gpu)
        for chooses in torch.cuda.set_device, torch.set_default_device:
            assert chooses.call_args_list == ([mock.call(gpu)] if gpu else [])
    assert f"over {backend}" in capsys.readouterr().out


def test_a_lesson_is_short_and_stands_on_earlier_ones_alone():
    ladder = ["plain", "ranks", *NAMES]
    assert {path.stem for path in ROOT.glob("lessons/*.py")} == {*ladder, "__init__"}
    for i, name in enumerate(ladder):
        text = (ROOT / f"lessons/{name}.py").read_text(encoding="utf-8")
        assert len(text.splitlines()) <= 200
        assert not re.search(r"torch\.(nn|optim|autograd)|requires_grad|\.backward\(\)", text)
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *rest in (f"{start}{alias.name}".split(".") for alias in node.names):
                    allowed = {*sys.stdlib_module_names, "torch", "kernels"}
                    assert rest[0] in ladder[:i] if package == "lessons" else package in allowed
