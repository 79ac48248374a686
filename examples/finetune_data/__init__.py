"""How `finetune.py` turns files into batches."""
