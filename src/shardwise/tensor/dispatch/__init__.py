"""From a torch call on sharded tensors to the local calls that each rank makes."""
