"""A whole run, from the flags to the last checkpoint."""

from llmpy.run.export import export_named, refuse_other_code, write_export
from llmpy.run.job import tokenizer_files
from llmpy.run.loop import command, execute
from llmpy.run.model import build_model, find_model, predict_and_check, starting_weights, trained_positions
