"""Turns an ExportedProgram into one flat, functional graph, with the conditions that it holds under."""
