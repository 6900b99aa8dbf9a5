"""What differs between the servers that hold files: listings, versions, ranges and uploads."""
