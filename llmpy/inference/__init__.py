"""Using a model without changing it: scoring and sampling."""

from llmpy.imports import keep_released_names
from llmpy.inference.sampling import check_prompt, check_sampling, continue_text, next_tokens
from llmpy.inference.scoring import HellaSwag, per_byte, read_hellaswag, score, validation_loss

keep_released_names(__name__)
