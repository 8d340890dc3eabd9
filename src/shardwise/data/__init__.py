"""From the user's files to batches of tokens: reading, chat templates, loss masks and packing."""

from shardwise.data.chat.tokenizer import byte_tokenizer, load_tokenizer
from shardwise.data.options import DataOptions
from shardwise.data.read.config import read_config
from shardwise.data.report import Report
from shardwise.data.samples import NO_LOSS
from shardwise.data.store.dataset import Batch, Dataset
from shardwise.data.store.mixture import Mixture
from shardwise.data.store.order import rows_for_step
from shardwise.data.store.preparation import prepare
from shardwise.data.store.split import split_off

__all__ = [
    "NO_LOSS",
    "Batch",
    "DataOptions",
    "Dataset",
    "Mixture",
    "Report",
    "byte_tokenizer",
    "load_tokenizer",
    "prepare",
    "read_config",
    "rows_for_step",
    "split_off",
]
