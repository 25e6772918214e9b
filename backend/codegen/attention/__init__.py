"""Attention with an online softmax: each block of keys updates a running maximum and running sums."""
