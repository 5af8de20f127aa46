"""Our own checkpoints: writing them safely, checking them, and choosing which to keep."""

from llmpy.checkpoints.files import CheckedSource, Checkpoint, Writer, check_savable, examine, model_files
from llmpy.checkpoints.folder import claim, in_output_dir, reserve, save, starting_point
from llmpy.checkpoints.keeper import Keeper
