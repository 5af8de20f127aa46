"""Renders a chat template, which cannot be trusted. This file runs as a process with limited time and memory."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2.sandbox

MAX_TEXT = 900_000  # characters. tiktoken crashes on a million spaces
_MAX_SECONDS, _MAX_MEMORY = 2, 1 << 30
_lock = threading.Lock()


@cache
def _worker(parent: int) -> Any:
    """One for each process, so that a fork does not share the pipes. Ctrl-C does not reach it."""
    pipe, command = subprocess.PIPE, [sys.executable, __file__]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)


def render(source: str, variables: dict[str, Any]) -> str:
    """Raises ValueError if the template fails, or passes a limit."""
    with _lock:
        worker, reply = _worker(os.getpid()), ""
        try:
            print(json.dumps([source, variables], default=str), file=worker.stdin, flush=True)
            reply = worker.stdout.readline()
        finally:
            if not reply:
                worker.kill()
                _worker.cache_clear()
    text, error = json.loads(reply) if reply else ("", f"it ran for more than {_MAX_SECONDS} seconds")
    if error:
        raise ValueError(error)
    return text


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


class _Namespace(jinja2.utils.Namespace):
    def __init__(self, /, *given: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*given, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if name.startswith("_"):  # Python and Jinja look such names up on an object
            _raise(f"it is unsafe to set {name} in a namespace")
        super().__setitem__(name, value)


@cache
def _compiled(source: str) -> jinja2.Template:
    """With the options, filters and functions that transformers gives a template."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    sandbox.add_extension("jinja2.ext.loopcontrols")
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals |= {"raise_exception": _raise, "namespace": _Namespace}
    sandbox.globals["dict"] = lambda *given, **named: dict(*given, **named)
    source = re.sub(r"({%[-+]?\s*)generation\b", r"\1if true", source)  # this tag marks an answer, and adds no text
    return sandbox.from_string(re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", source))


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)  # of CPU time. The signal ends this process
        try:
            source, variables = json.loads(line)
            today = datetime.fromisoformat(variables["llmpy_today"]) if variables["llmpy_today"] else datetime.now()
            text = _compiled(source).render(variables, strftime_now=today.strftime)
            reply = [text, ""] if len(text) <= MAX_TEXT else ["", f"it wrote more than {MAX_TEXT:,} characters"]
        except Exception as error:  # whatever a template can raise
            reply = ["", str(error)[:500] or type(error).__name__]
        print(json.dumps(reply), flush=True)
