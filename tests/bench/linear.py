"""Writes a linear model with 1,000 inputs, of any size.

Usage: linear.py PARAMETERS FILE
"""

import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

INPUTS = 1000

outputs = int(sys.argv[1]) // INPUTS
weights = np.random.default_rng(0).normal(0, 0.01, (outputs, INPUTS)).astype(np.float32)
graph = helper.make_graph(
    [helper.make_node("Gemm", ["x", "weight"], ["logits"], transB=1)],
    "linear",
    [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", INPUTS])],
    [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", outputs])],
    [numpy_helper.from_array(weights, "weight")],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
onnx.save(model, sys.argv[2])
