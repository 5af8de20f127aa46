"""Other projects' model files: Hugging Face's, llm.c's, nanoGPT's and llama.cpp's."""

from llmpy.formats import gguf_file, huggingface, llmc, nanogpt
from llmpy.formats.huggingface import check_savable, sync, whole_buffer, whole_chunk, write_files, write_tensors
from llmpy.formats.source import Source, check_limits
