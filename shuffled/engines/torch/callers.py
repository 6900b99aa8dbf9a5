"""Finds out what Accelerate or Lightning is doing with a `BatchSampler`.

Neither tells a sampler that it divides its batches again, or that it resumes, and both then give
wrong rows in silence. So the sampler looks for their objects among its callers, once in each epoch.
"""

import inspect
import sys
from typing import Any

from shuffled.base.errors import ShuffledError
from shuffled.loader.batching import Batching

_LIGHTNING_LOOPS = ("lightning.pytorch.loops", "pytorch_lightning.loops")
WAY_OUT = "use shuffled.torch.DataLoader in place of torch's DataLoader and the BatchSampler"


def _innermost(kinds: tuple[type, ...]) -> Any:
    """Return the closest caller's `self` that is of one of these kinds, or None."""
    frame = inspect.currentframe() if kinds else None
    while frame := frame and frame.f_back:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), kinds):
            return owner
    return None


def under_accelerate(batching: Batching) -> tuple[Batching, int]:
    """Return this process's batching, and how many times the sampler must yield each batch.

    Accelerate takes a batch for each of its processes from the sampler, and keeps one of them.
    """
    module = sys.modules.get("accelerate.data_loader")
    caller = module and _innermost((module.BatchSamplerShard, module.DataLoaderDispatcher))
    if module is None or caller is None:
        return batching, 1
    if isinstance(caller, module.DataLoaderDispatcher):
        if caller.state.num_processes == 1:
            return batching, 1
        raise ValueError(
            "with dispatch_batches, Accelerate would lose or repeat some of a BatchSampler's "
            f"rows: turn that off, or {WAY_OUT}"
        )
    rank, world_size = caller.process_index, caller.num_processes
    if batching.world_size not in (1, world_size) and world_size > 1:
        raise ValueError(
            f"the BatchSampler has world_size={batching.world_size}, but Accelerate divides the "
            f"rows among {world_size} processes: pass rank={rank}, world_size={world_size}"
        )
    if batching.world_size == 1:
        batching = batching._replace(rank=rank, world_size=world_size)
    return batching, world_size


def lightning_fit_loop() -> Any:
    """Return Lightning's loop over the epochs, if the call is from it and not from an inner one."""
    modules = [sys.modules[name] for name in _LIGHTNING_LOOPS if name in sys.modules]
    loop = _innermost(tuple(module._Loop for module in modules))
    return loop if isinstance(loop, tuple(module._FitLoop for module in modules)) else None


def next_lightning_epoch(loop: Any) -> int:
    """Return the epoch that Lightning goes on with, before it has brought its counts up to date."""
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    is_in_last_step = batches.is_last_batch and batches.total.completed < batches.total.processed
    return int(epochs.started if loop.restarting and is_in_last_step else epochs.processed)


def check_lightning_resume(loop: Any, begun_epoch: int | None, epoch: int) -> None:
    """Raise if Lightning's pass over an epoch would repeat rows that came before its checkpoint.

    The workers of the `DataLoader` may already have been given batches of `begun_epoch`.
    """
    if any(hasattr(loader, "state_dict") for loader in loop._combined_loader.flattened):
        return  # Such a loader restores its own position.
    done = loop.epoch_loop.batch_progress.current.processed
    advice = f"{WAY_OUT}, and give the Trainer shuffled.torch.lightning_callback()"
    if loop.restarting and 0 < done < loop.max_batches:
        raise ShuffledError(
            f"the checkpoint is from step {done} of an epoch, but Lightning starts a BatchSampler "
            "at its first batch, which repeats some rows and skips others. Resume from the end of "
            f"an epoch. To resume at any step, {advice}"
        )
    if begun_epoch not in (None, epoch):
        raise ShuffledError(
            f"Lightning started the DataLoader's workers on epoch {begun_epoch} before it went on "
            f"to epoch {epoch}, so the order of the rows would repeat: pass num_workers=0, or "
            f"{advice}"
        )
