"""Weight formats. Each owns how its weights are stored, and `coded.py` serves all the quantized ones."""
