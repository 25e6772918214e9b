"""The Open Inference Protocol over gRPC. Imported only where a port is set, since it needs an extra."""
