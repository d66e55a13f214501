"""What is done to a loaded model before it trains. `model/assembly.py` lists them in order."""
