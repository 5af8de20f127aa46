"""The text of the code that runs: whether it is what the disk holds now, and where it differs from the shipped text.

Both checks cover whole files, so that no edit can fall between two cases.
"""

import sys
from pathlib import Path
from typing import Any

import dist
import kernels
import profile_utils
import train_gpt2
from dist import UserError
from kernels import Kernels
from llmpy.architectures import llama
from llmpy.architectures.definitions import module_of, users_file
from llmpy.architectures.digests import Digest, imported_names, imported_text, is_a_library, of_statements, text_on_disk
from llmpy.architectures.edits import STOCK_STATEMENTS, Edits, added_members, step_digests
from llmpy.console import warn
from train_gpt2 import Config

Module = dict[str, Any]  # its globals
_OURS = {"kernels": kernels, "dist": dist, "profile_utils": profile_utils, "train_gpt2": train_gpt2, "llama": llama}
_FIRST_SEEN = {module: imported_text(vars(module)) for module in (dist, profile_utils, train_gpt2)}
_LLMPY = Path(__file__).parent.parent


def _in_use(config: Config) -> dict[str, Module]:
    """The shipped files that this model may run."""
    return {name: vars(module) for name, module in _OURS.items() if name != "llama" or module_of(config)}


def _file_name(module: Module) -> str:
    return Path(module["__file__"]).name


def current_statements() -> dict[str, dict[str, str]]:
    """What STOCK_STATEMENTS would be, were the files shipped as they were imported."""
    return {name: of_statements(imported_text(vars(module))) for name, module in _OURS.items()}


def changed_statements(config: Config) -> dict[str, list[str]]:
    """For each shipped file that differs, the names of its functions, classes and constants that differ."""
    found = {}
    for name, module in _in_use(config).items():
        now, stock = of_statements(imported_text(module)), STOCK_STATEMENTS[name]
        if differing := [key for key in now | stock if now.get(key) != stock.get(key)]:
            found[_file_name(module)] = differing
    return found


def files_digest(config: Config) -> dict[str, object]:
    """For ranks to compare. It covers the files and not memory, since a script may patch one rank on purpose."""
    ours = [of_statements(imported_text(vars(module))) for module in (kernels, train_gpt2)]
    theirs = of_statements(imported_text(module_of(config)))
    return {"the text of kernels.py or train_gpt2.py": ours, "--architecture, or the text of its file": theirs}


def edited_code(config: Config, k: Kernels, edits: Edits) -> list[Digest]:
    """A digest for each edited function, which lists all that the function reaches."""
    if not (parts := edits.parts):
        return []
    found = [one for name, one in step_digests(config).items() if name in parts]
    return found + [Digest(x) for name, x in vars(k).items() if name in parts] + [Digest(added_members(config))]


def _other_modules(config: Config, edited: list[Digest]) -> list[Module]:
    """The user's own files: the architecture's, and any that edited code imports or reaches."""
    reached = [module_of(config), *module_of(config).get("__helpers__", [])]
    names = {name for one in [*reached, *_in_use(config).values()] for name in imported_names(imported_text(one))}
    imported = [vars(sys.modules[name]) for name in sorted(names) if sys.modules.get(name) and not is_a_library(name)]
    hidden = {module.get("__name__") for module in reached}  # sys.modules may hold another file of such a name
    reached += [module for module in imported if module["__name__"] not in hidden]
    reached += [module for one in edited for module in one.modules]
    files = {module["__file__"]: module for module in reached if module.get("__file__")}
    shipped = [module.__file__ for module in _OURS.values()]
    return [
        module
        for file, module in files.items()
        if file == users_file(config) or not (file in shipped or Path(file).is_relative_to(_LLMPY))
    ]


def _name_in_copy(module: Module) -> str:
    """A module of a package keeps its folders, so that it can be imported from the copy."""
    folders = (module.get("__package__") or "").split(".")
    return "/".join([*filter(None, folders), _file_name(module)])


def source_copy(config: Config, k: Kernels, edits: Edits) -> dict[str, bytes]:
    """The source that differs from the shipped source, as it was when it was imported, by the name of each file."""
    edited, changed = edited_code(config, k, edits), changed_statements(config)
    ours = [module for module in _in_use(config).values() if _file_name(module) in changed]
    texts = [(_name_in_copy(module), imported_text(module)) for module in _other_modules(config, edited)]
    texts += [(_file_name(module), imported_text(module)) for module in ours]
    texts += [("notebook_cells.py", "\n\n".join(dict.fromkeys(x for one in edited for x in one.cells if x)).encode())]
    constants = {name: value for one in edited for name, value in one.constants.items()}  # a program can assign these
    texts += [("constants.txt", "".join(f"{name} = {value}\n" for name, value in constants.items()).encode())]
    found: dict[str, bytes] = {}
    for name, text in texts:
        if text or "/" in name:
            found[f"{len(found)}_{name}" if name in found else name] = text
    return found


def warn_if_stale(config: Config, k: Kernels, edits: Edits) -> None:
    """Python reads a file once. So after an edit on disk, a notebook still runs the old code."""
    edited = edited_code(config, k, edits)
    for module in [*_in_use(config).values(), *_other_modules(config, edited)]:
        if text_on_disk(module) != imported_text(module) or any(module["__file__"] in x.outdated for x in edited):
            was = f"{_file_name(module)} has changed on the disk since it was imported"
            warn(f"{was}, and its old text will run; start Python again")


def refuse_a_reload() -> None:
    """importlib.reload makes new classes, but other modules keep the old ones. So only part of an edit would run.

    The functions of kernels.py are looked up anew for each model, so that file alone may be reloaded.
    """
    reloaded = [module for module, text in _FIRST_SEEN.items() if imported_text(vars(module)) != text]
    for module, name in (dist, "Ranks"), (profile_utils, "Clock"), (kernels, "Kernels"):
        old, new = vars(train_gpt2)[name], vars(module)[name]
        was_reloaded = old is not new and old.__module__ == new.__module__
        if was_reloaded and (module is not kernels or _class_text(old) != _class_text(new)):
            reloaded.append(module)
    if reloaded:
        name = _file_name(vars(reloaded[0]))
        raise UserError(f"{name} has been reloaded, but other files still hold its old classes; start Python again")


def _class_text(kernels_class: type) -> str:
    return Digest(kernels_class, apart=vars(kernels)).value
