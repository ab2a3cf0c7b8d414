"""What becomes of the last layer's result."""
