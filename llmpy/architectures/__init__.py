"""Finds what a reader has edited in the four files."""

from llmpy.architectures.defaults import STOCK_DEFAULTS, default_kernels, edited_defaults, empty_model
from llmpy.architectures.edits import (
    Edits,
    compare_edits,
    files_digest,
    find_edits,
    functions_of,
    gpt2_shapes,
    kernel_digest,
    op_of,
    warn_if_stale,
    with_saved_fields,
)
from llmpy.architectures.rng import RngUse, seeded
