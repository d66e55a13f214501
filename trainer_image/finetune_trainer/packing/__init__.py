"""From examples to the packed micro-batches of each step and rank."""
