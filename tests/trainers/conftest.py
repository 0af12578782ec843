import sys

# These need megatron-core 0.21, which needs Python 3.12. `make test` runs them in its second environment.
collect_ignore = ["with_megatron"] if sys.version_info < (3, 12) else []
