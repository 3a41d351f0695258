"""The parts of `remote-sim export`, which writes a policy as an ONNX file."""
