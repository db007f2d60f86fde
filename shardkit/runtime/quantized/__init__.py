"""Running quantized weights without keeping a dequantized copy."""
