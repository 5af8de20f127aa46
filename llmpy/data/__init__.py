"""Files to records, records to documents or conversations, those to tokens, and tokens to batches."""

from llmpy.data.conversations import Conversations
from llmpy.data.documents import Reading, holds_chats, read_turn
from llmpy.data.files import Files, choose_files
from llmpy.data.inputs import Inputs, Rows, open_conversations, open_tokens
from llmpy.data.records import PLAIN_TEXT, kind_of, read_records
from llmpy.data.shards import HEADER_BYTES, Dataset, Shard, header, open_shard, shard_header
