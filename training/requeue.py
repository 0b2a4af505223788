"""Requeueing under SLURM: when to act on its signal, and whether a run is the restart of an earlier one."""

import os
import signal
import threading
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from snn.storage import read_checkpoint
from snn.training.private import cluster_environment, requeue_checkpoints


class Requeue:
    """Delays Lightning's handler of the requeue signal until the run is between two batches.

    Python runs a handler between any two lines, so Lightning's could save half of an update, or be reached by the
    processes of a DDP run at different batches.
    """

    def __init__(self) -> None:
        self._handler: Any = None
        self._signal = 0
        self._received = False
        self.requested = False
        """Whether this process has asked SLURM to requeue its job."""

    def listen(self, trainer: Trainer) -> None:
        """Take over the signal. Lightning puts the original handler back when the run ends."""
        environment = cluster_environment(trainer)
        self._handler = None
        if not isinstance(environment, SLURMEnvironment) or threading.current_thread() is not threading.main_thread():
            return
        if environment.auto_requeue and environment.requeue_signal is not None:
            self._signal = environment.requeue_signal
            self._handler = signal.signal(self._signal, self._receive)

    @property
    def listening(self) -> bool:
        return callable(self._handler)

    def _receive(self, *_: Any) -> None:
        self._received = True

    def due(self, trainer: Trainer) -> bool:
        """Whether any process has received the signal. All processes must ask at the same points."""
        if not self.listening or not trainer.strategy.reduce_boolean_decision(self._received, all=False):
            return False
        self._received, self.requested = False, True
        return True

    def hand_over(self, trainer: Trainer) -> None:
        """Let Lightning's handler call `scontrol requeue`, once `last.ckpt` has been saved."""
        earlier = requeue_checkpoints(trainer)
        self._handler(self._signal, None)
        # The handler saves a second copy, which Lightning would load in every later call without a `ckpt_path`.
        if trainer.is_global_zero:
            for copy in requeue_checkpoints(trainer) - earlier:
                copy.unlink()

    def job(self) -> dict[str, Any] | None:
        """What a checkpoint records of the SLURM job that wrote it."""
        if (job_id := SLURMEnvironment.job_id()) is None:
            return None
        return {"id": job_id, "restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)), "requeued": self.requested}

    def restarts(self, checkpoint: Path) -> bool:
        """Whether this SLURM job wrote `checkpoint` before it was requeued, by its own request or by SLURM's."""
        if (now := self.job()) is None or not checkpoint.is_file():
            return False
        then = read_checkpoint(checkpoint).get("slurm_job")
        return then is not None and then["id"] == now["id"] and (then["requeued"] or then["restarts"] < now["restarts"])
