"""The Hugging Face Hub. The only importer of `huggingface_hub`."""
