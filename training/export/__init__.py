"""From fp32 weights to a compressed, evaluated version."""
