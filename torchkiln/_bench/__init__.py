"""The benchmark: TorchKiln beside eager, ONNX Runtime, OpenVINO and Inductor."""
