"""From a source's files to shards: read, partition, split, cache."""
