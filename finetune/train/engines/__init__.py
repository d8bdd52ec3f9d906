"""From packs and a loss function to one update of the weights, on any number of ranks."""
