"""The vLLM sampler. vLLM pins another torch, so it is a program on the PATH and is never imported."""
