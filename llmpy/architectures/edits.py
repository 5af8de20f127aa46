"""Finds a reader's edits, by three rules.

1. A function is edited if its statement, or one that it mentions, is not the shipped one, or if its module now holds
   another object under that name. The twins, the KV cache and the names GPT-2 and Llama are only for unedited code.
2. An edited function runs as written. A checkpoint has a copy of each edited file and of the architecture's file.
3. A file that has changed since it was imported is refused. So is a checkpoint that had another forward pass.
"""

import ast
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

import dist
import kernels
import profile_utils
import train_gpt2
from dist import UserError
from kernels import Kernels
from llmpy.architectures import llama
from llmpy.architectures.definitions import (
    DEFINITIONS,
    LLAMA_FIELDS,
    Module,
    family,
    files_of,
    head_name,
    homes,
    tables,
)
from llmpy.console import warn
from train_gpt2 import Config, Shapes

# A statement's digest is a short hash of its code. Comments, docstrings, annotations and formatting do not count

UNNAMED = "other statements"  # those that define no name. They may change anything in their file
_IGNORED = {"annotation", "returns", "type_comment", "simple", "kind", "ctx"}


class Statement(NamedTuple):
    digest: str
    names: set[str]  # the names and the attributes that it mentions
    attributes: set[str]


Found = dict[tuple[str, str], Statement]  # by file and name


def record(module: Module) -> None:
    """Notes a module's text and objects as they are now. Each of the four files does this for itself."""
    module.update(__source__=Path(module["__file__"]).read_bytes(), __defined__=dict(module))


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _syntax(node: object) -> object:
    """Like ast.dump, but without docstrings, annotations, and the empty fields that versions of Python add."""
    if isinstance(node, list):
        return [_syntax(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    if isinstance(node, ast.FunctionDef) and node.name == "new_model":  # its defaults become those of the flags
        return _syntax(node.body)
    if isinstance(node, ast.AST):
        fields = [(name, x) for name, x in ast.iter_fields(node) if name not in _IGNORED and x not in (None, [])]
        return type(node).__name__, [(name, _syntax(x)) for name, x in fields]
    return node


def _defined_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    return [name for child in ast.iter_child_nodes(node) for name in _defined_by(child)]


@lru_cache(32)
def statements(source: bytes) -> dict[str, Statement]:
    """By the names that they define. Several statements that define one name count as one."""
    nodes: dict[str, list[object]] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = (getattr(node, "module", None) or "").removeprefix("llmpy").lstrip(".")  # as the wheel has it
            for alias in node.names:
                nodes.setdefault(alias.asname or alias.name.split(".")[0], []).append(f"{module} {alias.name}")
        elif _syntax([node]) and not re.match(r"(if )?__\w+__", ast.unparse(node)):
            for name in _defined_by(node) or [UNNAMED]:
                nodes.setdefault(name, []).append(node)
    texts = {name: repr(_syntax(defining)) for name, defining in nodes.items()}
    return {
        name: Statement(digest(text), *({*re.findall(rf"'{field}', '(\w+)'", text)} for field in ("id", "attr")))
        for name, text in texts.items()
    }


def of_object(value: object) -> str:
    """For a value that a program has assigned, and that no file's text describes."""
    code = getattr(getattr(value, "fget", value), "__code__", None)  # a property has its function in fget
    text = repr((code.co_code, code.co_names, code.co_consts) if code else value)
    return digest(re.sub(r" at 0x[^>]*", "", text))


def follow(module: Module, name: str, found: Found) -> None:
    """Adds to `found` the statement that defines a name, and all that it mentions."""
    key, known = (module.get("__file__", ""), name), statements(module.get("__source__", b""))
    if key in found or name not in known:
        return
    found[key], value = known[name], module.get(name)
    is_imported_number = isinstance(value, int | float) and not known[name].names
    if is_imported_number or value is not module.get("__defined__", module).get(name):
        found[key] = known[name]._replace(digest=digest((known[name].digest, of_object(value))))
    follow(getattr(value, "__globals__", {}), getattr(value, "__name__", ""), found)  # it may have been imported
    for other in [*known[name].names, UNNAMED]:
        follow(module, other, found)
        for attribute in known[name].attributes:  # as in llama.rope_forward
            follow(getattr(module.get(other), "__dict__", {}), attribute, found)


record(vars(llama))
FILES = {"kernels.py": kernels, "dist.py": dist, "profile_utils.py": profile_utils, "train_gpt2.py": train_gpt2}
FILES["llama.py"] = llama
SHIPPED = Path(__file__).with_name("shipped.json")  # written by python -m dev.figures digests: see docs/contributing.md
_RECORD = json.loads(SHIPPED.read_bytes())
_STOCK = {file: set(_RECORD[file].split()) for file in FILES}
_PASSES = ("forward", "chunked_loss", "backward", "backward_and_reduce_block")
FORWARD = {"embedding_forward", "block_forward", "final_norm_forward", "head_matrix", "forward", "chunked_loss"}
_ONLY_IN_TRAINING = ("classifier", "sum_of_squares", "adamw", "muon")  # the classifier turns logits into a loss


@dataclass(frozen=True)
class Edits:
    parts: dict[str, str]  # by name, each edited function's digest, changed weight's shape or new field's value
    called: tuple[str, ...]  # the kernels that the step calls
    files: dict[str, bytes]  # the text of each edited file, and of the architecture's file
    used: set[tuple[str, str]]  # the file and the name of each statement that the model's functions mention
    shipped: str = _RECORD["forward"]  # identifies this release's forward pass, against which the edits were found

    @property
    def to_forward_pass(self) -> dict[str, str]:
        return _to_forward_pass(self.parts)

    @property
    def ops(self) -> set[str]:
        """The ops that have an edited or new function."""
        return {op_of(name) for name in self.called if name in self.parts}

    @property
    def to_block(self) -> bool:
        """Whether the step may call a kernel in a way that its twin has not been tested for."""
        return bool(self.parts.keys() & {*DEFINITIONS, *_PASSES} - {"initialize"}) or "grouped_attention" in self.ops

    @property
    def to_backward_pass(self) -> set[str]:
        """These may add to a gradient after the ranks have started to sum it."""
        return self.parts.keys() & {"backward", "backward_and_reduce_block", "embedding_backward"}


def _to_forward_pass(parts: dict[str, str], fields: bool = True) -> dict[str, str]:
    """Those that can change a model's output. Without `fields`, it leaves out the values of Config's new fields."""
    others = {*vars(train_gpt2), *_ONLY_IN_TRAINING} - {*FORWARD, "new_model"}
    found = {name: x for name, x in parts.items() if not (name in others or " in " in name or "_backward" in name)}
    return {name: x for name, x in found.items() if fields or "." not in name or x[0] == "<"}


def op_of(kernel: str) -> str:
    return "norm" if kernel == "sum_of_squares" else kernel.removesuffix("_forward").removesuffix("_backward")


def functions_of(k: object) -> dict[str, Callable[..., Any]]:
    """The kernels of a Kernels, or of a module such as kernels.py."""
    return {name: x for name, x in vars(k).items() if name[0] != "_" and callable(x) and not isinstance(x, type)}


def stock_shapes(config: Config) -> tuple[Shapes, Shapes]:
    """The shipped block table and outer table. Other projects' files hold these, whatever a reader edits."""
    C, block = config.C, Shapes()
    if family(config) == "llama":
        F, shared = vars(config)["F"], vars(config)["NKV"] * C // config.NH
        rows = {"qw": C, "kw": shared, "vw": shared, "attprojw": C, "gatew": F, "upw": F}
        block = {name: (n, C) for name, n in rows.items()} | {"fcprojw": (C, F), "ln1w": (C,), "ln2w": (C,)}
        return block, {"wte": (config.Vp, C), "lnfw": (C,), head_name(config): (config.Vp, C)}
    layers = {"ln1": (C,), "qkv": (3 * C, C), "attproj": (C, C), "ln2": (C,), "fc": (4 * C, C), "fcproj": (C, 4 * C)}
    for name, shape in layers.items():  # in llm.c's order
        block |= {f"{name}w": shape, f"{name}b": shape[:1]}
    return block, {"wte": (config.Vp, C), "wpe": (config.maxT, C), "lnfw": (C,), "lnfb": (C,)}


def _changes_to_shape(config: Config) -> dict[str, str]:
    """The weights that are new, absent or of another shape, and what has been added to Config."""
    block, outer = stock_shapes(config)
    ours, stock, parts = tables(config), [block] * config.L + [outer], {}
    for name in {name: None for table in ours + stock for name in table}:
        if (shapes := [table.get(name) for table in ours]) != [table.get(name) for table in stock]:
            parts[f"weight {name}"] = ", ".join(dict.fromkeys(str(x) for x in shapes if x is not None)) or "absent"
    known = {"Vp", "outer", "arch", *(LLAMA_FIELDS if family(config) == "llama" else LLAMA_FIELDS[:5])}
    for name in [name for name in dir(config) if name[:2] != "__" and name not in known]:
        code = f"<{of_object(getattr(type(config), name, 0))}>"
        parts[f"Config.{name}"] = repr(getattr(config, name)) if name in config.__dataclass_fields__ else code
    return parts


def find_edits(config: Config, k: Kernels | None = None) -> Edits:
    """The edits to this model's code. `k` is the model's kernels, if it has been built."""
    # The model's own functions, and the kernels that they and the step call
    where, parts, used = homes(config) | dict.fromkeys(_PASSES, vars(train_gpt2)), dict[str, str](), Found()
    step = [x.attributes for name, x in statements(train_gpt2.__source__).items() if name not in (*DEFINITIONS, "main")]
    wanted = {*DEFINITIONS, *_PASSES}.union(*step)
    while name := next((name for name in where if name in wanted), ""):  # a kernel may call further kernels
        follow(where.pop(name), name, found := Found())
        wanted, used = wanted.union(*(x.attributes for x in found.values())), used | found
        file = "train_gpt2.py" if name in vars(train_gpt2) else "kernels.py"
        digests = {x.digest for x in found.values()} or {name}
        if not digests <= _STOCK["llama.py" if family(config) == "llama" and name in vars(llama) else file]:
            parts[name] = digest(sorted(digests.difference(*_STOCK.values())))  # so that an upgrade leaves it as it is
    called = {name: home[name] for name, home in homes(config).items() if name in wanted and name not in DEFINITIONS}

    # Every other statement of the shipped files
    files = {Path(x["__file__"]).name: x["__source__"] for x in files_of(config) if x is not vars(llama)}
    for file, module in list(FILES.items())[: None if files_of(config) else -1]:
        known, now = statements(module.__source__), vars(module)
        if edited := {name: x.digest for name, x in known.items() if x.digest not in _STOCK[file]}:
            files.setdefault(file, module.__source__)
        edited |= {name: name for name, x in now.get("__defined__", {}).items() if name in known and now[name] is not x}
        parts |= {x if x == "new_model" else f"{x} in {file}": edited[x] for x in edited if x not in parts}

    # Kernels that have been assigned in `k`. A twin stands for the code that there was when it was chosen
    for name, function in functions_of(k if k and "new_model" not in parts else object).items():
        if name in called and called[name] not in (function, getattr(function, "__wrapped__", None)):
            twin, noted = getattr(k, "stands_for", {}).get(name, (None, ""))
            parts[name] = noted if function is twin else of_object(function)
    return Edits({name: x for name, x in (parts | _changes_to_shape(config)).items() if x}, (*called,), files, {*used})


@contextmanager
def seeded(where: torch.device, *seeds: int) -> Iterator[None]:
    """For an edited step that uses random numbers, as dropout does. Afterwards the generators are as they were."""
    with torch.random.fork_rng([where] if where.type == "cuda" else []):
        torch.default_generator.manual_seed(hash(seeds) % 2**63)
        if where.type == "cuda":
            torch.cuda.manual_seed(hash(seeds) % 2**63)
        yield


def compare_edits(config: Config, stored: dict[str, Any], folder: str, strict: bool) -> bool:
    """Refuses a stored model that had other weights or another forward pass. Returns whether any code differs.

    `stored` is its config.json. Unless `strict`, a model whose functions were not edited may start an experiment.
    """
    edits, saved, copy = find_edits(config), stored.get("edits", {}), Path(folder) / "source"
    then, now = _to_forward_pass(saved, fields=False), _to_forward_pass(edits.parts, fields=False)
    differing = [name for name in then | now if then.get(name) != now.get(name)]
    copies = [name for name in {stored.get("architecture_file", ""), *FILES} if (copy / name).is_file()]
    changed = {x for x in copies if statements((copy / x).read_bytes()) != statements(edits.files.get(x, b""))}
    fix = "use the code that made it" if then else "undo the edits, or start from random weights"
    if then and changed:
        fix = "put back " + ", ".join(str(copy / name) for name in sorted(changed))
        fix += " (give an architecture's file to --architecture)" if changed - FILES.keys() else ""

    stock = {f"weight {name}" for table in stock_shapes(config) for name in table}
    if reshaped := [x for x in differing if x.startswith("weight ") and (strict or x in then or x in stock)]:
        each = [f"{x} is {then.get(x, 'as shipped')} there and {now.get(x, 'as shipped')} here" for x in reshaped]
        raise UserError(f"{folder} does not fit parameter_shapes: {'; '.join(each)}. To load it, {fix}")
    if then and stored.get("shipped") != edits.shipped:  # another release's digests cannot be compared with ours
        if copies and not changed and edits.files.keys() == set(copies):
            return False
        upgraded = FILES.keys() - (() if "shipped" in stored else ["kernels.py"])  # the files that may have changed
        if changed <= upgraded and then.keys() - FORWARD == now.keys() - FORWARD and now:
            warn(f"{folder} is from another release, so its edits cannot be compared with yours; they must be the same")
            return True
    message = f"{folder} was made with different code in {', '.join(differing)}"
    if differing and (strict or any(not name.startswith("weight ") for name in then)):
        raise UserError(f"{message}, so its results here would be wrong; {fix}")
    if differing:
        warn(f"{message}; unless that is the experiment, undo the edits")
    return saved != edits.parts
