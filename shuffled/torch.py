"""For PyTorch: a client under torchrun, a data loader, and the parts for torch's own loader."""

from shuffled.base.extras import need_extra

need_extra("torch", "torch")

from shuffled.engines.torch.data_loader import DataLoader
from shuffled.engines.torch.job import init
from shuffled.engines.torch.lightning import lightning_callback
from shuffled.engines.torch.sampler import BatchSampler, RowDataset
from shuffled.engines.torch.trainer.training import feed_trainer

__all__ = ["BatchSampler", "DataLoader", "RowDataset", "feed_trainer", "init", "lightning_callback"]
