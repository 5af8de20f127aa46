"""The architectures: Llama, a user's own file, and what a reader has edited."""

from llmpy.architectures import llama
from llmpy.architectures.definitions import family, head_name, key_value_heads, tables, users_file, with_config
from llmpy.architectures.edits import Edits, compare_edits, find_edits, functions_of, op_of, seeded, stock_shapes
from llmpy.architectures.loading import fields_in, scratch_config, stored_config
