"""A PyTorch dataset and loader. Importing this imports torch; `import recordfeed` does not."""

import torch

if torch.__version__ < "2.6":  # torch compares its version number by number
    raise ImportError(f"recordfeed.torch needs torch 2.6 or later, not {torch.__version__}")

from recordfeed.torch._dataset import Dataset
from recordfeed.torch._loader import Loader
from recordfeed.torch._tensors import _tensor_batch as _tensor_batch  # pickled batches name it here

__all__ = ["Dataset", "Loader"]
