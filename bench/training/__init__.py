"""The loader beside what trainers would use instead. `make bench-training` runs it."""
