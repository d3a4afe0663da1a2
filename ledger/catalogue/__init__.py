"""Public prices: the catalogue of genai-prices, its updates, and which entry a name means."""
