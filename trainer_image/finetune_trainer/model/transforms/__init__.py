"""The transforms that are applied to a loaded model before it trains. `model/assembly.py` lists them in order."""
