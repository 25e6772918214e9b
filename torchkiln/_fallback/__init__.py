"""`fallback=True`: what cannot be compiled runs in PyTorch, between compiled stages.

Program --partition--> stages and eager operations --compile each stage--> executable --bind--> instance
"""
