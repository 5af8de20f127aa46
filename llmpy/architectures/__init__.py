"""The architectures: Llama and its variants, a user's own file, and what a reader has edited."""

from llmpy.architectures import llama, llama_variants
from llmpy.architectures.definitions import (
    family,
    head_name,
    head_size,
    is_variant,
    key_value_heads,
    model_type,
    tables,
    users_file,
    with_config,
)
from llmpy.architectures.edits import Edits, compare_edits, find_edits, functions_of, op_of, seeded, stock_shapes
from llmpy.architectures.loading import BUILT_IN, fields_in, scratch_config, stored_config
