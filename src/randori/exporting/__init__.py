"""Agents as ONNX files."""
