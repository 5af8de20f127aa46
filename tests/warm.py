"""Runs `python ARGUMENTS` in a fork of a process that has imported PyTorch already, which saves seconds each time.

That process has none of our code, so a command still finds its own, by its folder and PYTHONPATH.
"""

import gc
import multiprocessing
import multiprocessing.connection
import os
import runpy
import sys
import tempfile
import time
import types

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["numpy", "torch", "torch._dynamo"])


def _be_python(arguments, cwd, env, log):
    gc.freeze()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    del sys.modules["tests"], sys.modules[__name__]
    libraries = [path for path in sys.path if path.startswith((sys.prefix, sys.base_prefix)) and "lib" in path]
    given = [os.path.abspath(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
    if arguments[0] == "-m":
        sys.path[:], sys.argv = [os.getcwd(), *given, *libraries], arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.path[:], sys.argv = ["", *given, *libraries], ["-c", *arguments[2:]]
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(arguments[1], vars(main))
    else:
        script = os.path.abspath(arguments[0])
        sys.path[:], sys.argv = [os.path.dirname(script), *given, *libraries], arguments
        runpy.run_path(script, run_name="__main__")


def run(arguments, cwd, envs, timeout=300):
    """One process for each environment. Returns the first failure's status, or 0, and all that they printed."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        running = [_context.Process(target=_be_python, args=(arguments, cwd, env, log.name)) for env in envs]
        status, deadline = 0, time.monotonic() + timeout
        for process in running:
            process.start()
        try:
            while running and multiprocessing.connection.wait(
                [p.sentinel for p in running], deadline - time.monotonic()
            ):
                for process in [p for p in running if p.exitcode is not None]:
                    running.remove(process)
                    if process.exitcode and not status:  # the others may be waiting for it
                        status, deadline = process.exitcode, time.monotonic() + 20
        finally:
            for process in running:
                process.kill()
        return status or ("timed out" if running else 0), log.read()
