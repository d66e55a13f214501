"""hack/standin.sh puts this folder on the path, so Python runs this file at the start of every process, ranks too."""

from cuda_standin import imports

imports.install()
