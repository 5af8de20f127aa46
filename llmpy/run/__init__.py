"""The parts of a run, which train_gpt2.main puts together."""

from llmpy.run.commands import explain, export_named, write_export
from llmpy.run.job import Job, process
from llmpy.run.model import Origin, apply_settings, build_model, find_model, new_store
from llmpy.run.setup import check, complete, has_same_data, open_data
