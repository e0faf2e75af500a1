"""Opening Hugging Face models and tokenizers."""
