"""Files as shards of Arrow tables, for datasets and streams."""
