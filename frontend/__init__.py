"""PyTorch in, TOSA out. Private: nothing here is a stable interface."""
