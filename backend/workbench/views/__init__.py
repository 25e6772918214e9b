"""The text of each step, the LLVM IR and the assembly, split by kernel and source line."""
