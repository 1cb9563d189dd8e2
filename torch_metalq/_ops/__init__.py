"""The operators. Importing this registers them as `torch.ops.metalq`."""

from .checks import FLOAT_DTYPES, check_float_dtype
from .library import dequantize, embedding, linear

__all__ = ["FLOAT_DTYPES", "check_float_dtype", "dequantize", "embedding", "linear"]
