"""The formats of export.py. They need extras/huggingface, because they all use Hugging Face's names for the weights."""
