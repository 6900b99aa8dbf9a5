"""What feeds a training loop: the order of each epoch, its checkpoint, and the loader."""
