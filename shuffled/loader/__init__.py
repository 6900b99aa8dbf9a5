"""This package turns datasets, streams and mixtures into one rank's batches.

The rows of a source come in *windows*, and each window is permuted as a whole. A dataset is one
window. A stream cuts each epoch into many (`windows.py`). `sources.py` is all that a loader knows
of the client's handles. At each *step*, every rank gets one batch.

Three abstractions take a row from its window to a batch, and each wraps the one before it:

1. An `Order` (`order.py`) says which row of which window of which source is at each position. It
   does no I/O. `schedule.py` gives each position its source, and `source_order.py` its row there.
   `batching.py` gives it its rank, and in a mixture `dealing.py` does.
2. A `Feed` (`feed.py`) opens the windows that the order asks for, and fetches the rows of several
   steps at a time, ahead of their use (`fetch.py`). `step_rows.py` cuts those rows into batches.
3. A `Pass` (`passes.py`) hands out the batches one by one. Each comes with the `Bookmark` after it,
   and the pass moves the `Cursor` there. A checkpoint is the cursor's bookmark (`cursor.py`),
   together with what proves that it belongs to these rows (`checkpoints.py`).

A bookmark is all the state that there is. After a checkpoint is loaded, and after an error, a new
order and a new feed begin at the bookmark.

`Loader` (`loader.py`) and `shuffled.torch.DataLoader` make passes over a feed. Each transforms the
batches between the feed and the pass, for which `Loader` has a `BatchQueue` (`batch_queue.py`).
`shuffled.torch.BatchSampler` leaves the fetching to torch, and needs only the order and the pass.
"""
