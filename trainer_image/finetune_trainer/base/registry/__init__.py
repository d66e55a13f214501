"""The client of an OCI registry, which both reading and publishing a model use."""
