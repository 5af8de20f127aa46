"""plain.py against autograd and the trainer, and every other lesson against plain.py."""

import ast
import importlib
import itertools
import re
import sys
from argparse import Namespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as c10d
from torch.testing._internal.distributed.fake_pg import FakeStore

import train_gpt2
from dev import oracle
from lessons import costs, plain, ranks, zero_bubble
from tests import book
from tests.helpers import ROOT, on_ranks, python, slow
from tests.lesson_driver import DEFAULTS, LADDER, STEPS, TEXT, losses, odd_sizes, on_one_device, sized, variants, watch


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


def option(variant, name, default):
    found = re.search(rf"--{name} (\d+)", variant)
    return int(found[1]) if found else default


def mix_of(variant, W, B):
    """A variant, in the terms of costs.py."""
    lesson = variant.split()[0]
    pp = W if lesson in ("pipeline", "interleaved", "zero_bubble") else option(variant, "pp", 1)
    tp = W if lesson in ("tensor_parallel", "sequence_parallel") else option(variant, "tp", 1)
    cp = W if lesson == "ring_attention" else 1
    dp = W // (pp * tp * cp)
    M = option(variant, "micro_batches", B // dp if lesson in ("pipeline", "interleaved", "zero_bubble", "mesh") else 1)
    return costs.Mix(dp, pp, cp, tp, option(variant, "stage", 0), M)


def whole_gradients(variant, parts, expected):
    """Yields ((l, name), gradient) for each gradient that the ranks' parts make up."""
    W, mix = len(parts), mix_of(variant, len(parts), B=1)
    for l, table in expected.items():
        if mix.zero:
            ends = np.cumsum([x.size for x in table.values()])
            flat = np.concatenate([part[l] for part in parts])
            assert len(flat) == ends[-1]
            for (name, x), piece in zip(table.items(), np.split(flat, ends)):
                yield (l, name), piece.reshape(x.shape)
            continue
        for name in table:
            pieces = [part[l][name] for part in parts if name in part.get(l, {})]
            assert len(pieces) == W // mix.pp * (2 if name == "wte" and mix.pp > 1 else 1)
            slices = mix.tp if name in ("qkvw", "qkvb", "fcw", "fcb", "wte", "attprojw", "fcprojw") else 1
            axis = int(slices > 1 and "proj" in name)
            if variant.startswith("expert") and name.startswith("fc"):
                slices = W
            copies = [pieces[first : first + slices] for first in range(0, len(pieces), slices)]
            if name.startswith("qkv"):
                copies = [[np.split(piece, 3)[i] for i in range(3) for piece in copy] for copy in copies]
            copies = [np.concatenate(copy, axis) for copy in copies]
            assert all(np.array_equal(copy, copies[0]) for copy in copies), "the copies would drift apart"
            yield (l, name), copies[0]


def textbook(variant, r, W, L, NH, C, V, B, T):
    """In fp32 values: what rank r sends in a step, and the weights, gradients and moments that it keeps."""
    N, block, ring = B * T, 12 * C * C + 13 * C, (W - 1) / W
    outer = (V + T + 2) * C
    P = L * block + outer
    if variant.startswith("zero "):
        stage = int(variant[-1])
        sent = ring * (3 * P - block - outer if stage == 3 else 2 * P)
        return sent, P / (W if stage == 3 else 1), P / (W if stage >= 2 else 1), 2 * P / W
    sent, held = 2 * ring * P, P
    if variant.startswith(("tensor_parallel", "sequence_parallel")):
        whole = L * 6 * C + (T + 2) * C
        loss = N * V + 2 * N if " gathered" in variant else 2 * N * 3
        sent, held = ring * (2 * (4 * L + 2) * N * C + loss), whole + (P - whole) / W
    if variant.startswith("sequence_parallel"):  # the LayerNorms' gradients, and perhaps a second gather in each branch
        sent += ring * (2 * (2 * L + 1) * 2 * C + ("regathered" in variant) * 2 * L * N * C)
    if variant.startswith(("pipeline", "zero_bubble", "interleaved")):
        first, last = r == 0, r == W - 1
        v = option(variant, "stages", 2) if variant.startswith("interleaved") and W > 1 else 1
        sent = (2 * v - first - last) * N * C + (first != last) * V * C
        held = L // W * block + (first or last) * V * C + first * T * C + last * 2 * C
        if v * W == 2 * L and v > 1:  # a stage is one branch, so a rank has only attention or only MLPs
            held += v * (2 * C * C + C / 2) * (1 if r % 2 else -1)
    if variant.startswith("ring_attention") and W > 1:
        sent += L * 2 * N * C / W * (3 * (W - 1) + (not variant.endswith("gathered")))
    return sent, held, held, 2 * held


IN_COSTS = "data_parallel", "zero", "tensor_parallel", "pipeline", "ring_attention", "mesh"


def check_against_costs(variant, r, W, counted, L, NH, C, V, B, T):
    """costs.py's formulas must give what the lessons count."""
    o = Namespace(n_layer=L, n_head=NH, n_embd=C, vocab_size=V, sequence_length=T, sequences=B, dtype="float32")
    o.recompute, mix = 0, mix_of(variant, W, B)
    stage = r // (W // mix.pp)
    memory, traffic = costs.memory(o, mix, stage), costs.traffic(o, mix, stage)
    if not variant.startswith(("tensor_parallel", "mesh")):  # the others do not count their logits
        del memory["logits"]
    assert {kind: counted.get(kind, 0) for kind in memory} == pytest.approx(memory, abs=0.01)
    assert counted["sent"] == pytest.approx(sum(traffic.values()), abs=0.01)
    for axis in ("dp", "pp", "tp") if variant.startswith("mesh") else ():
        assert counted[f"sent along {axis}"] / STEPS == pytest.approx(traffic[axis], abs=0.01)


def check_schedule(variant, output, W, M):
    """From the drawing alone: the bubble, the work, and that nothing starts before its input has been made."""
    lines = re.findall(r"^rank \d  (.*)", output, re.M)
    v = option(variant, "stages", 2) if variant.startswith("interleaved") else 1
    bubble = (W - 1 + max(0, W - M)) / (3 * M) if "apart" in variant else (W - 1) / (v * M)
    idle = "".join(lines).count(".")
    assert len(lines) == W and idle / (len("".join(lines)) - idle) == pytest.approx(bubble)
    assert re.search(rf"busy: {bubble:.3f}. The formula: .* = {bubble:.3f}", output)
    events = {}  # for each letter and rank, a (start, end) for each micro-batch
    for r, line in enumerate(lines):
        for event in re.finditer(r"([A-Iw])\d(--)?", line):
            events.setdefault((event[1], r), []).append(event.span())
    forwards = [(letter, r) for letter in "FGHI"[:v] for r in range(W)]
    path = forwards + [("BCDE"["FGHI".index(letter)], r) for letter, r in reversed(forwards)]
    pairs = [*itertools.pairwise(path), *((("B", r), ("w", r)) for r in range(W) if "apart" in variant)]
    for before, after in pairs:
        assert len(events[before]) == len(events[after]) == M
        assert all(made[1] <= used[0] for made, used in zip(events[before], events[after])), (before, after)
    for r, line in enumerate(lines if not variant.startswith("interleaved") else []):
        in_flight = np.cumsum([1 if event == "F" else -1 for event in re.findall("[FB]", line)])
        assert in_flight.max() == (M if "afab" in variant else min(M, W - r))


def check_counts(variant, everyone, sizes):
    W, output, lesson = len(everyone), everyone[0]["output"], variant.split()[0]
    rows = re.findall(r"^  \w.*?([\d,]+) +([\d,]+) = \S", output, re.M)
    assert len(rows) >= {"interleaved": 2, "expert_parallel": 4}.get(lesson, 5), output
    assert all(count == formula for count, formula in rows), output
    for r, seen in enumerate(everyone):
        counted = seen["counted"] | {"sent": seen["sent"][-1] - seen["sent"][-2]}  # from one update to the next
        if sizes == DEFAULTS and seen["written"][-1]:  # the kernel's count also has gloo's headers
            sent = counted["sent"]
            assert 0.999 * sent <= seen["written"][-1] - seen["written"][-2] <= 1.02 * sent + 4096
        if lesson in IN_COSTS and not re.search("gathered|afab", variant):
            check_against_costs(variant, r, W, counted, **sizes)
        if lesson in ("mesh", "expert_parallel"):
            continue
        sent, *held = (4 * values for values in textbook(variant, r, W, **sizes))
        assert re.search(rf"bytes, on rank [\d, ]*{r}.*\n  sent in a step +{round(sent):,} ", output)
        if lesson != "interleaved":
            assert [counted[kind] for kind in ("weights", "gradients", "moments")] == pytest.approx(held, abs=0.01)
        # All else that is alive at the update: the batch, and two (N, C) that the loop names or gloo has yet to drop.
        spare = 8 * sizes["B"] * sizes["T"] * (2 + sizes["C"] / (1 if mix_of(variant, W, B=1).tp > 1 else W))
        assert sum(held) <= seen["alive"] <= sum(held) + spare
    if lesson in ("pipeline", "interleaved", "zero_bubble"):
        check_schedule(variant, output, W, mix_of(variant, W, sizes["B"]).M)
    if lesson == "ring_attention":
        work = [seen["counted"]["computed"] for seen in everyone]
        assert work == ([(r + 1) * work[0] for r in range(W)] if variant.endswith(" ring") else [work[0]] * W)


@pytest.mark.parametrize("W", [1, slow(2), slow(3), slow(4), slow(8)])
def test_every_variant_has_the_gradients_and_losses_of_one_device_and_counts_that_fit(W, tmp_path):
    driver = f"-m tests.lesson_driver {tmp_path}"
    python(driver) if W == 1 else on_ranks(W, driver)
    found = [torch.load(tmp_path / f"{r}.pt", weights_only=False) for r in range(W)]
    sizes, commands = odd_sizes(W) if W == 3 else DEFAULTS, set(map(on_one_device, variants(W)))
    with sized(odd_sizes(W), torch.float64):
        exact = {command: watch(command) for command in commands}
    with sized(sizes, torch.float32):
        printed = {command: losses(watch(command)["output"]) for command in commands if "96" not in command}

    for variant in variants(W):
        print(variant)
        for step, expected in enumerate(exact[on_one_device(variant)]["grads"]):
            parts = [rank["float64"][variant]["grads"][step] for rank in found]
            for (l, name), whole in whole_gradients(variant, parts, expected):
                assert whole.dtype == np.float64 and whole.shape == expected[l][name].shape
                assert abs(whole - expected[l][name]).max() <= 1e-10 * abs(expected[l][name]).max(), (step, l, name)
        if "--experts 96" in variant:
            assert re.search(r"^block .* 0\b", found[0]["float64"][variant]["output"], re.M), "no expert was idle"
            continue
        everyone = [rank["float32"][variant] for rank in found]
        assert losses(everyone[0]["output"]) == pytest.approx(printed[on_one_device(variant)], abs=3e-6)
        assert not any(seen["output"] for seen in everyone[1:])
        check_counts(variant, everyone, sizes)

    for lesson, options, shown in book.lesson_runs(W):
        assert book.missing(shown, found[0]["float32"][f"{lesson} {options}"]["output"]) == [], (lesson, options)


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


MUST_DIVIDE = {"data_parallel": "B C", "zero": "B C", "tensor_parallel": "NH V", "pipeline": "L", "ring_attention": "T"}
MUST_DIVIDE |= {"sequence_parallel": "NH V", "zero_bubble": "L", "expert_parallel": "B"}


@pytest.fixture
def pretend():
    """Makes this process one rank of several, whose messages go nowhere."""
    yield lambda rank, world: c10d.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    if c10d.is_initialized():
        c10d.destroy_process_group()


@pytest.mark.parametrize(
    "lesson, size",
    [(lesson, size) for lesson, sizes in MUST_DIVIDE.items() for size in sizes.split()],
)
def test_each_size_that_must_divide_is_named(lesson, size, pretend, capsys):
    pretend(0, 3)
    sizes = odd_sizes(3) | {size: 4}
    with sized(sizes, torch.float32), pytest.raises(SystemExit, match="1"):
        watch(lesson)
    assert f"({size}) do not divide among 3 ranks" in capsys.readouterr().err


@pytest.mark.parametrize(
    "W, command, message",
    [
        (4, "mesh --dp 2 --tp 2 --pp 2", "does not have 4 ranks; start it with torchrun --nproc-per-node 8"),
        (2, "mesh --tp 3", "4 heads (NH) do not divide by 3"),
        (3, "mesh --tp 2", "does not have 3 ranks; start it with torchrun --nproc-per-node 2"),
        (2, "mesh --tp 0", "must each be 1 or more"),
        (2, "mesh --dp -1 --tp -2", "must each be 1 or more"),
        (8, "mesh --tp 8", "4 heads (NH) do not divide by 8; give --tp"),
        (8, "mesh --pp 8", "4 blocks (L) do not divide by 8; give --pp"),
        (3, "mesh", "8 sequences of a batch (B) do not divide by 3; give --dp"),
        (2, "mesh --micro_batches 8", "(B/dp) do not divide by 8; give --micro_batches"),
        (4, "interleaved --stages 4", "8 branches (2L) do not divide into 16 stages, 4 on each of 4 ranks"),
        (4, "interleaved --micro_batches 2", "give --micro_batches a multiple of 4"),
        (4, "expert_parallel --experts 6", "give --experts a multiple of 4"),
        (64, "ring_attention --variant zigzag", "a zigzag needs 2W equal stretches"),
    ],
)
def test_options_that_do_not_suit_the_ranks_are_named(W, command, message, pretend, capsys):
    pretend(0, W)
    with pytest.raises(SystemExit, match="1"):
        watch(command)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("variant", ["together", "apart"])
def test_only_apart_sends_dx_before_any_dw(variant, rank, pretend, monkeypatch):
    """The drawing assumes so, and cannot show it."""
    events = []
    monkeypatch.setattr(ranks, "start_exchange", lambda send, _: events.append("send" * (rank - 1 in send)) or [])
    monkeypatch.setattr(zero_bubble, "weights_backward", lambda _: events.append("dw"))
    monkeypatch.setattr(zero_bubble, "attention_branch_backward", lambda dout, *_: events.append("dx") or dout)
    pretend(rank, 4)
    w, tokens = zero_bubble.pipeline.our_weights(), torch.zeros(8, 1, plain.T, dtype=torch.int64)
    zero_bubble.run(tokens, tokens, w, plain.zeros_like(w), [], variant)
    following = [after for before, after in itertools.pairwise(events) if before == "dx"]
    assert following == ["send" if variant == "apart" else "dw"] * 8 and events.count("dw") == 8


def test_interleaved_stages_that_differ_get_a_bound(pretend):
    pretend(0, 1)
    with sized(odd_sizes(1) | {"L": 3}, torch.float32), mock.patch.object(c10d, "all_gather_object") as gather:
        watch("interleaved")
    count, formula = re.search(r"([\d,]+) +([\d,]+) = at most", gather.call_args[0][1]).groups()
    assert 0.8 < int(count.replace(",", "")) / int(formula.replace(",", "")) < 1


# The experts' sizes depend on the router's numbers, which `meta` does not have.
@pytest.mark.parametrize("variant", [variant for variant in variants(2) if not re.match("expert|.*stages 4", variant)])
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
    for rank in (0, 1) if mix_of(variant, 2, B=2).pp > 1 else (1,):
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
    assert {path.stem for path in ROOT.glob("lessons/*.py")} == {*LADDER, "__init__"}
    for i, name in enumerate(LADDER):
        text = (ROOT / f"lessons/{name}.py").read_text(encoding="utf-8")
        assert len(text.splitlines()) <= 200
        assert not re.search(r"torch\.(nn|optim|autograd)|requires_grad|\.backward\(\)", text)
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for package, *rest in (f"{start}{alias.name}".split(".") for alias in node.names):
                    allowed = {*sys.stdlib_module_names, "torch", "kernels"}
                    assert rest[0] in LADDER[:i] if package == "lessons" else package in allowed
