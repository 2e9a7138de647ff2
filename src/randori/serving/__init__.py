"""Takes agents out of Python: to simulators that call in over HTTP, and into ONNX files."""
