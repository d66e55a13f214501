"""The code that runs in prepare and trainer pods."""

import logging
import os

# transformers imports torchao wherever it is installed, and that loads CUDA libraries which FP8 training does not use.
# It also logs warnings about them and about its own use of torch, on which a user cannot act.
os.environ.setdefault("TORCHAO_FORCE_SKIP_LOADING_SO_FILES", "1")
logging.getLogger("torchao").setLevel(logging.ERROR)
logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
