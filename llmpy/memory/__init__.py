"""Predicts the memory that a run needs, and finds settings that fit a budget."""

from llmpy.memory.allowance import Examples, hellaswag_tokens
from llmpy.memory.budget import KNOBS, Candidate, candidates, describe, fit
from llmpy.memory.predictor import PARTS, MemoryPredictor, Moment, Prediction, bytes_per_step, saved_activations, size
from llmpy.memory.tracker import Tracker
