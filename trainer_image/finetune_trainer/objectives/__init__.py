"""What a job optimizes: how rows become examples, and the loss on them."""
