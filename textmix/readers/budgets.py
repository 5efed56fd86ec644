"""A task's part of its host's threads and memory."""

import dataclasses

from textmix.readers.parts import SharedPieces


@dataclasses.dataclass(frozen=True)
class Budget:
    """It sets the speed and the memory of a lane's reading, and never changes a result.

    Attributes:
      share: The task's part of a lane's work.
      lanes: How many lanes the host runs.
      shared_pieces: What those lanes have read last, if there are several.
      lengths_only: Whether no row is filled, so that no stored token is worth fetching ahead.
    """

    share: float = 1.0
    lanes: int = 1
    shared_pieces: SharedPieces | None = None
    lengths_only: bool = False

    @property
    def load(self) -> float:
        """The part of the whole process's work that one lane of the task does."""
        return self.share / self.lanes

    @property
    def block_share(self) -> float:
        """The share that sizes its blocks. Small blocks are slow, so a few lanes keep theirs."""
        return self.share * min(1, 4 / self.lanes)
