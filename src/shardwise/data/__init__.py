"""From the user's files to batches of tokens: reading, chat templates, loss masks and packing."""

from shardwise.data.config import read_config
from shardwise.data.dataset import NO_LOSS, Batch, Dataset
from shardwise.data.options import DataOptions
from shardwise.data.order import rows_for_step
from shardwise.data.preparation import prepare
from shardwise.data.report import Report
from shardwise.data.tokenizer import byte_tokenizer, load_tokenizer

__all__ = [
    "NO_LOSS",
    "Batch",
    "DataOptions",
    "Dataset",
    "Report",
    "byte_tokenizer",
    "load_tokenizer",
    "prepare",
    "read_config",
    "rows_for_step",
]
