"""Gives transformers our quantiser as soon as its models are imported, without importing them."""

import importlib

import wrapt

wrapt.register_post_import_hook(
    lambda _: importlib.import_module("ops.sparsity.linear.hf_quantizer"), "transformers.modeling_utils"
)
