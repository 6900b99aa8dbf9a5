"""Rollouts of 16 KiB through a queue, beside TransferQueue and Mooncake Store."""
