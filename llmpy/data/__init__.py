"""Files to records, records to documents or conversations, those to tokens, and tokens to batches."""

from llmpy.data.documents import Reading, holds_chats, is_turns, parsed, read_tools, read_turn
from llmpy.data.inputs import Files, Inputs, Rows, choose_files, open_conversations, open_tokens
from llmpy.data.records import PLAIN_TEXT, kind_of, read_records
from llmpy.data.shards import HEADER_BYTES, SHARD_KINDS, Dataset, Shard, header, id_dtype, open_shard
from llmpy.data.tokens import Conversations
