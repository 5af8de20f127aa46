"""Text to token ids, and back; and chat templates."""

from llmpy.tokenizer.builtin import BYTE_VOCAB, GPT2_FILES, MAX_VOCAB, Tokenizer, gpt2_file, tokenizer_for
from llmpy.tokenizer.characters import read_meta_pkl
from llmpy.tokenizer.chat import ChatTemplate, Turn, plain_template
from llmpy.tokenizer.files import GENERATION, begins_as_gpt2
from llmpy.tokenizer.huggingface import HFTokenizer, MissingTokenizer
from llmpy.tokenizer.loading import BUILT_IN, load_tokenizer, tokenizer_beside, tokenizer_by_size, tokenizer_of_model
