"""`--quantize`: presenting a plain source as a compressed-tensors checkpoint."""
