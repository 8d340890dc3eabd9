"""Reading, writing and converting checkpoints, in bounded memory and with no process group."""

from shardwise.checkpoint.convert import Conversion, convert_checkpoint
from shardwise.checkpoint.engine.atomic import atomic_folder
from shardwise.checkpoint.errors import DamagedCheckpoint
from shardwise.checkpoint.native.trained import Adapter
from shardwise.checkpoint.native.training import Piece, StoredTraining, write_rank
from shardwise.checkpoint.stored import (
    StoredModel,
    base_checksums,
    open_model,
    open_training,
    save_frozen,
    write_manifest,
)

__all__ = [
    "Adapter",
    "Conversion",
    "DamagedCheckpoint",
    "Piece",
    "StoredModel",
    "StoredTraining",
    "atomic_folder",
    "base_checksums",
    "convert_checkpoint",
    "open_model",
    "open_training",
    "save_frozen",
    "write_manifest",
    "write_rank",
]
