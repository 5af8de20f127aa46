"""What a resumed run does differently from the run that saved its checkpoint."""

import os
from dataclasses import replace

from llmpy import flags
from llmpy._prepare import Job

# The flags that can change a number: a loss, a speed or a peak of memory. Or which checkpoints are left
_TOLD = [name for group in ("Data", "Step", "Optimizer", "Speed", "Memory") for name in flags.GROUPS[group]]
_TOLD += ["checkpoint_every", "keep_checkpoints", "keep_best", "val_loss_every", "val_max_steps", "hellaswag"]
_UNTOLD = {"device", "timeout", "offload_dir", "plan_ranks", "plan_measure"}  # "machine" says more than --device
_UNTOLD |= {"tokenizer"}  # which a run cannot change
_SCHEDULE = ["learning_rate", "warmup_iters", "num_iterations", "learning_rate_decay_frac", "schedule", "cooldown_frac"]


def _if_not_saved(job: Job) -> dict[str, object]:
    return {"schedule": "cosine", "muon_lr_factor": job.settings.muon_lr_factor}


def changes(job: Job) -> list[str]:
    if not job.resumed:
        return []
    state, settings, machine = job.resumed.state, job.settings, job.machine
    step, before, now = (
        state["step"],
        flags.DEFAULTS | _if_not_saved(job) | state["settings"],
        vars(settings).copy(),
    )
    now |= {name: os.path.abspath(now[name]) for name in flags._PATHS if now[name]}
    found = [
        f"--{name} was {_shown(before[name])}, and is now {_shown(now[name])}"
        for name in _TOLD
        if before[name] != now[name] and name not in _UNTOLD
    ]
    if state.get("machine", machine) != machine:
        found.append(f"it ran on {state['machine']}, and now runs on {machine}")
    if job.validation_changed:
        best = "; --keep_best starts afresh, and keeps its best so far" if settings.keep_best else ""
        found.append(f"validation scores other tokens, so its losses cannot be compared with the earlier ones{best}")
    if step >= settings.num_iterations:
        found.append(f"no step is left to take; to train on, raise --num_iterations above {step}")
    elif 0 < step <= before["num_iterations"] and any(before[name] != now[name] for name in _SCHEDULE):
        last = replace(settings, **{name: before[name] for name in _SCHEDULE}).for_the_loop.lr(step)
        coming = settings.for_the_loop.lr(step + 1)
        if coming != last:
            found.append(f"the learning rate goes from {last:.2e} to {coming:.2e}, as its schedule is laid out anew")
    return found


def _shown(value: object) -> object:
    return "not set" if value in (None, "") else value
