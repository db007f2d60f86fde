"""Config, tokenizer and meta model. The only importer of `transformers`."""
