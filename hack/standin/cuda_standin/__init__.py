"""The Python half of the stand-in CUDA runtime. docs/testing-cuda.md says what it can and cannot show.

Import torch before any module of this package, because importing torch imports them in turn: see imports.py.
"""
