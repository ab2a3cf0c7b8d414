"""Keeps Python's garbage collector out of the steps."""

import gc

# More than the steps under way hold. Their objects have no cycles, and by default each would be walked several times.
_YOUNG_OBJECTS = 20_000


def settle_collector() -> None:
    """Once the model is loaded."""
    gc.freeze()  # a full collection over torch's objects would pause every stream for a tenth of a second
    gc.set_threshold(_YOUNG_OBJECTS)
