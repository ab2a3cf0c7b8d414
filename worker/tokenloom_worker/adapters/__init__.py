"""Fine-tunes of the base model: their files, their weights, and which of them are on the device."""
