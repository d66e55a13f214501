"""`finetune evaluate`: judges a result on new rows, with a job of no steps."""
