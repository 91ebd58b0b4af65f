"""Fitted models in torch and ONNX."""
