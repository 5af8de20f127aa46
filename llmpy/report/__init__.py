"""What a run tells its user: the banner, the log, metrics.jsonl and TensorBoard."""

from llmpy.report import tensorboard
from llmpy.report.banner import describe_data, describe_model
from llmpy.report.kernel_times import KernelTimes
from llmpy.report.log import RunLog
from llmpy.report.roofline import Limits, measure_limits
