"""Text to token ids, and back; and chat templates."""

from llmpy.tokenizer.chat import ChatTemplate, Turn, plain_template
from llmpy.tokenizer.kinds import BUILT_IN, BYTE_VOCAB, END_OF_TEXT, MAX_VOCAB, HFTokenizer, MissingTokenizer, Tokenizer
from llmpy.tokenizer.loading import GENERATION, load_tokenizer, read_meta_pkl, tokenizer_beside, tokenizer_of_model
