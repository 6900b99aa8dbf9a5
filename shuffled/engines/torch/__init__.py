"""For PyTorch: a client for each rank, a data loader, and the parts for torch's own loader."""
