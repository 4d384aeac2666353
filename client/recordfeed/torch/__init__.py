"""A PyTorch dataset and loader. Importing this imports torch; `import recordfeed` does not."""

from recordfeed.torch._dataset import Dataset
from recordfeed.torch._loader import Loader
from recordfeed.torch._tensors import _tensor_batch as _tensor_batch  # pickled batches name it here

__all__ = ["Dataset", "Loader"]
