"""Puts stand-ins in the place of torch's functions, and takes them out again."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class StandIn:
    """Calls `handle(replaced, ...)` in place of a function or method, until `remove()`.

    `replaced` is whatever stood there, so another library's patch stays in the chain. If one is
    put on top of this, `remove()` leaves it alone, and this only passes calls on.
    """

    def __init__(self, owner: object, name: str, handle: Function) -> None:
        self.replaced: Function = getattr(owner, name)
        self._owner, self._name, self._own = owner, name, vars(owner).get(name)
        self._call: Function = functools.partial(handle, self.replaced)
        self._is_bound = hasattr(self.replaced, "__self__")  # a class method
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, _: type | None = None) -> Function:
        if instance is None and not self._is_bound:
            # Tensor subclasses compare the method that they are handed with torch's own.
            return self.replaced
        return self._call if self._is_bound else functools.partial(self._call, instance)

    def remove(self) -> None:
        self._call = self.replaced
        if vars(self._owner).get(self._name) is not self:
            return
        if self._own is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)
