"""Faster versions of the functions in kernels.py, called twins, and the checks on them."""

from llmpy.twins import fused
from llmpy.twins.cases import TOLERANCE, disagreement, signature_of
from llmpy.twins.choice import choose, functions, versions
from llmpy.twins.fused import without_cudnn
