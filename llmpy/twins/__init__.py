"""Faster versions of the functions in kernels.py, called twins, and the checks on them."""

from llmpy.twins import fused
from llmpy.twins.cases import LLAMA_OPS, OPS, Case, check
from llmpy.twins.choice import (
    GROUPED_PARTS,
    TRITON_LLAMA_OPS,
    TRITON_OPS,
    Functions,
    KernelSet,
    attention_operators,
    choose,
    expected,
    functions,
    preserving_dout,
    read_file,
)
from llmpy.twins.first_writes import FirstWriteStore, writing_first
from llmpy.twins.fused import without_cudnn
from llmpy.twins.probe import check_wiring, watched
