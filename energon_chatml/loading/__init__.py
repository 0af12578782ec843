"""`build_data_loader`: measuring lengths, following the plan with workers, and checkpoints."""

from ..errors import EmptySplitError as EmptySplitError
