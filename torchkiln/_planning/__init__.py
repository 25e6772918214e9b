"""Makes precision plans from a dataset: by calibration, and for `auto` by a search within a budget."""
