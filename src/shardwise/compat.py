"""Every private or renamed API of torch and transformers that Shardwise needs."""
