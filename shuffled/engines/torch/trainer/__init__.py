"""This package lets Hugging Face's `Trainer` read data loaders.

`training.py` has `feed_trainer`, and keeps the position in the checkpoints. `evaluation.py` makes
each row count once in an evaluation. `models.py` fits the ranks and the batches to the model.
"""
