"""The architectures: Llama, a user's own file, and what a reader has edited in the shipped files."""

from llmpy.architectures import llama
from llmpy.architectures.defaults import STOCK_DEFAULTS, default_kernels, edited_defaults, empty_model
from llmpy.architectures.definitions import (
    describe_fields,
    family,
    head_name,
    key_value_heads,
    tables,
    users_file,
    with_config,
)
from llmpy.architectures.edits import (
    Edits,
    compare_edits,
    find_edits,
    forward_edits,
    functions_of,
    gpt2_shapes,
    kernel_digest,
    new_weights,
    op_of,
    stock_shapes,
    with_saved_fields,
)
from llmpy.architectures.loading import SHIPPED_ARCHITECTURES, fields_in, scratch_config, stored_config
from llmpy.architectures.rng import RngUse, seeded
from llmpy.architectures.sources import changed_statements, files_digest, refuse_a_reload, source_copy, warn_if_stale
