"""Files to records, records to documents, documents to tokens, and tokens to batches."""

from llmpy.data.chat_splits import chat_template, longest_conversation, open_conversations
from llmpy.data.chats import read_turn
from llmpy.data.conversations import Conversations
from llmpy.data.documents import READING_VERSION, Reading
from llmpy.data.files import find_files, first_of
from llmpy.data.shards import (
    HEADER_BYTES,
    MAX_SHARD_TOKENS,
    Dataset,
    Shard,
    header,
    open_shard,
    shard_header,
    tokenizer_of_shards,
)
from llmpy.data.splits import Inputs, Rows, choose_files, open_inputs, require_fit
from llmpy.data.text import json_lines, read_file
