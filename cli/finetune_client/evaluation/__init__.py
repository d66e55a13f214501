"""Makes the job of no steps that judges a result on new rows. Start reading at `request.py`."""
