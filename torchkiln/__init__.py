"""Compile PyTorch models to fast CPU code, and check them against eager."""
