"""Tables in training: planning, sharding, fused optimizers, UVM and mapped tables."""
