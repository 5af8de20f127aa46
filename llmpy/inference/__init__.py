"""Using a model without changing it: scoring, sampling and chat."""

from llmpy.inference.chat import answer, converse, template_for_chat
from llmpy.inference.sampling import check_sampling, continue_text, next_tokens, whole_characters
from llmpy.inference.scoring import HellaSwag, per_byte, read_hellaswag, score, validation_loss
