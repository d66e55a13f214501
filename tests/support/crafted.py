"""Stored data that shows whether reading it ran code."""


class WritesMarker:
    """Its pickle creates an empty file when it is loaded freely."""

    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return open, (self.marker, "w")
