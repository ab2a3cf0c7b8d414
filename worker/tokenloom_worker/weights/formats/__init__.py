"""Weight formats. Each owns how its weights are loaded, stored and multiplied."""
