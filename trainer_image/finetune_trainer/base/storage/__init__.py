"""Addresses turned into folders, on volumes and on S3."""
