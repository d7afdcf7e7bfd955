"""Local training, as a pure function of weights, shard, client state and seed."""
