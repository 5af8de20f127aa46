"""nanoGPT's ckpt.pt and build-nanogpt's model_*.pt. They are pickles, but nothing in them is executed."""

from pathlib import Path

from torch import Tensor

from dist import UserError
from llmpy.console import warn
from llmpy.formats import huggingface, source
from llmpy.tokenizer import Tokenizer, read_meta_pkl
from train_gpt2 import Config, Fill

_SHAPE = {"L": "n_layer", "NH": "n_head", "C": "n_embd", "V": "vocab_size", "maxT": "block_size"}


class Source(source.Source):
    def __init__(self, path: Path) -> None:
        self.location, saved = str(path), source.unpickle(path)
        run = saved.get("config")
        fields = vars(run) if isinstance(run, source.PickledConfig) else None
        args = saved.get("model_args", fields)
        self._exact_gelu = fields is None or "bias" in fields  # only nanoGPT has that field
        if not (isinstance(args, dict) and isinstance(saved.get("model"), dict) and set(_SHAPE.values()) <= set(args)):
            raise source.unreadable(path, "is a PyTorch file with", args if isinstance(args, dict) else saved)
        if others := sorted(set(args) - {*_SHAPE.values(), "bias", "dropout"}):
            raise UserError(f"{path} is from a changed nanoGPT, with the setting {others[0]}; give a plain GPT-2")
        self.config = Config(**{ours: args[theirs] for ours, theirs in _SHAPE.items()})
        source.check_limits(self.config, str(path))
        self._has_biases, self.dropout = args.get("bias", True), args.get("dropout", 0)
        self._dataset = str(run.get("dataset", "")) if isinstance(run, dict) else ""

    def tokenizer(self, name: str) -> Tokenizer | None:
        """meta.pkl may be beside the model, or in data/ if the model is in out*/ of a checkout of nanoGPT."""
        folder = Path(self.location).absolute().parent
        places = folder / "meta.pkl", folder.parent / "data" / self._dataset / "meta.pkl"
        return next((read_meta_pkl(path, self.config.V) for path in places if path.is_file()), None)

    def open_weights(self) -> Fill:
        if self._exact_gelu:
            biases = "" if self._has_biases else "Its missing biases start at zero, and are trained. "
            gelu = "whose GELU is exact where GPT-2's is a tanh, so its loss here differs a little"
            warn(f"{self.location} is nanoGPT's, {gelu}. {biases}Its optimizer state is not used")
        weights = source.Weights([Path(self.location)], inside="model")
        weights.check_unused(huggingface.stored_names(self.config))

        def fill(l: int, tensors: dict[str, Tensor]) -> None:
            for name, tensor in tensors.items():
                stored = huggingface.stored_name(self.config, l, name)
                ours = tensor[: self.config.V] if name == "wte" else tensor
                if stored.endswith(".bias") and not self._has_biases:
                    ours.zero_()
                else:
                    ours.copy_(weights.get(stored, ours.shape))  # its matrices are (out, in), like ours
            weights.release(last=l == self.config.outer)

        return fill
