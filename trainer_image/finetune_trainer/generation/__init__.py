"""The sampler, which generates answers with the weights that are being trained."""
