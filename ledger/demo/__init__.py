"""What `demo` plays through the real gate: four first runs, or a made-up month of work."""
