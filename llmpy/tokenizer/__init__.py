"""Text to token ids, and back; and chat templates."""

from llmpy.tokenizer.builtin import BUILT_IN, BYTE_VOCAB, END_OF_TEXT, MAX_VOCAB, Tokenizer
from llmpy.tokenizer.chat import ChatTemplate, Turn, plain_template
from llmpy.tokenizer.huggingface import HFTokenizer, MissingTokenizer
from llmpy.tokenizer.loading import GENERATION, load_tokenizer, read_meta_pkl, tokenizer_beside, tokenizer_of_model
