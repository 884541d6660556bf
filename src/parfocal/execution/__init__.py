"""How the work is laid out: devices, precision, micro-batches, replicas, shards and pipeline stages."""
