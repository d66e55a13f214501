"""Generates the CRD, the schema for editors and the API reference from the models."""
