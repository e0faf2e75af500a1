"""The formats of export.py. They need extras/huggingface, whose names for the weights they share."""
