"""`shuffled` beside what people would pick instead. `make bench-peers` runs it."""
