"""From a config, its data and the hardware to a planned job."""
