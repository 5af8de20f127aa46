"""Other projects' model files: Hugging Face's, llm.c's and nanoGPT's."""

from llmpy.formats import huggingface, llmc, nanogpt
from llmpy.formats.gather import names_in, whole_buffer, whole_chunk
from llmpy.formats.reference import reference_losses
from llmpy.formats.source import Source, check_limits
