"""The Open Inference Protocol's messages, with its binary tensor extension."""
