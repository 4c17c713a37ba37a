"""`functools.cached_property` as it is from Python 3.12 on: without a lock.

In 3.11 all objects of a class share one. A property that waits for another lock can then deadlock with that lock's
holder, and a child that is forked while a thread is inside the property can never read it.
"""

import functools
import sys
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance, owner=None):
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
