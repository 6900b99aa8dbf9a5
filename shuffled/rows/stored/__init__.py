"""The stored layouts of maps, shards and named values, and the plans for reading them."""
