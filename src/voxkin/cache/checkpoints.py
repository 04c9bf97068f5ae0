"""Checkpoints, from which an interrupted training run resumes.

The key of a checkpoint is a digest of all its inputs, so a run with other data or settings never loads it.
"""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from voxkin.arrays import StateDict
from voxkin.cache.digests import compute_cache_key
from voxkin.cache.disk_cache import get_local_cache
from voxkin.errors import ClusterError

KEEP_FEATURES_VARIABLE = "VOXKIN_CACHE_KEEP"

log = logging.getLogger(__name__)


class Checkpoint:
    """The saved state of one computation. This base class stores nothing."""

    def load_state(self) -> StateDict | None:
        return None

    def save_state(self, state: StateDict) -> None:
        pass


NO_CHECKPOINT = Checkpoint()


@dataclass
class CheckpointManager:
    """Tracks the checkpoints and features of one run, which are stored in the disk cache."""

    start_time: float = field(default_factory=time.time)
    keys: set[str] = field(default_factory=set)
    logged_messages: set[str] = field(default_factory=set)
    feature_erasers: list[Callable[[], None]] = field(default_factory=list)  # one for each feature job

    def get_checkpoint(self, *inputs: object) -> Checkpoint:
        """Return the checkpoint of a computation that depends only on `inputs`."""
        return _DiskCheckpoint(self, compute_cache_key(*inputs))

    def log_once(self, level: int, message: str) -> None:
        if message not in self.logged_messages:
            self.logged_messages.add(message)
            log.log(level, message)

    def finish_run(self) -> None:
        """Delete the run's checkpoints, and its features unless `VOXKIN_CACHE_KEEP` is 1."""
        self.delete_checkpoints()
        if os.environ.get(KEEP_FEATURES_VARIABLE) == "1":
            return
        try:
            while self.feature_erasers:
                self.feature_erasers.pop()()
        except ClusterError as error:  # the result is saved, so the run has not failed
            log.warning("Features remain on the workers. Run 'voxkin cache clear' on each: %s", error)

    def delete_checkpoints(self) -> None:
        """Delete this run's checkpoints. Call it only after the result has been saved."""
        while self.keys:
            get_local_cache("checkpoints").remove_entry(self.keys.pop())


@dataclass
class _DiskCheckpoint(Checkpoint):
    manager: CheckpointManager
    key: str

    def load_state(self) -> StateDict | None:
        state = get_local_cache("checkpoints").read(self.key)
        if state is not None and self.key not in self.manager.keys:
            self.manager.log_once(logging.INFO, "Resuming from the checkpoints of an interrupted run.")
        self.manager.keys.add(self.key)
        return state

    def save_state(self, state: StateDict) -> None:
        self.manager.keys.add(self.key)
        cache = get_local_cache("checkpoints")
        is_written = cache.write(self.key, state, self.manager.start_time)
        if cache.max_bytes and not is_written:
            self.manager.log_once(
                logging.WARNING,
                "A checkpoint did not fit in the cache, so an interruption would lose work. "
                "Raise VOXKIN_CACHE_GB.",
            )
