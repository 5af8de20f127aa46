"""Other projects' model files: Hugging Face's, llm.c's and nanoGPT's."""

from llmpy.formats import huggingface, llmc, nanogpt
from llmpy.formats.huggingface import check_savable, sync, whole_buffer, whole_chunk, write_files, write_tensors
from llmpy.formats.source import Source, check_limits
