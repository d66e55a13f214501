"""Resolves storage URIs to folders on volumes and on S3."""
