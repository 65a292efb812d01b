"""Finds the definition that `MODULE:NAME` stands for. A function of that name is called for it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.common.kwargs import Kwargs
from refqd_mpi.common.module_state import ModuleState
from refqd_mpi.common.user_code import blaming, import_module_of

if TYPE_CHECKING:
    from refqd_mpi.common.parameters import Signature

Function = TypeVar("Function", bound=Callable[..., Any])

_latest: dict[Callable[..., Any], tuple[Kwargs, Any]] = {}
"""Each function's latest arguments and result.

No earlier result is kept. A function may set something that its definition reads later, such as an
entry of Gymnasium's registry, so going back to other arguments calls it again.
"""
_remembering: list[Any] = []


class Source(NamedTuple):
    """A part's name with the values of its parameters: all that says which definition it is."""

    name: str
    kwargs: Kwargs = Kwargs()

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def of(values: Mapping[str, Any]) -> "Source":
        """Return the source of a part whose settings have not been validated yet."""
        return Source(values["name"], Kwargs(values.get("kwargs")))

    def signature(self, *kinds: type) -> "Signature":
        """Return the parameters of the function that the name leads to. A definition has none."""
        # Imported late, for the sake of --help.
        from refqd_mpi.common.parameters import Signature, signature_of

        found = self._look_up(kinds)
        return Signature() if isinstance(found, kinds) else signature_of(found)

    def find(self, *kinds: type) -> Any:
        """Return the definition, which must be of one of the `kinds`, or raise a `Refusal`."""
        found = self._look_up(kinds)
        if isinstance(found, kinds):
            if self.kwargs:
                raise Refusal(f"{self} is no function, so it has no {', '.join(self.kwargs)}")
            return found
        kwargs, made = _latest.get(found, (self.kwargs, None))
        if made is None or kwargs != self.kwargs:
            _latest[found] = (self.kwargs, None)
            state = ModuleState(self.name.partition(":")[0]) if kwargs != self.kwargs else None
            made = self._call(found, kinds)
            if state and (overwritten := state.overwritten()):
                _latest[found] = (kwargs, None)
                raise Refusal(
                    f"{self} overwrites {overwritten}, so what it returns for some values would "
                    "change what it has returned for others. Keep its parameters out of globals: "
                    "define the functions that need them inside it"
                )
            _latest[found] = (self.kwargs, made)
        if not isinstance(made, kinds):
            raise Refusal(f"{self} should return a {_one_of(kinds)}, and gave {_type_of(made)}")
        return made

    def _call(self, function: Callable[..., Any], kinds: tuple[type, ...]) -> Any:
        signature, arguments = self.signature(*kinds), {}
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        for name, value in (defaults | dict(self.kwargs)).items():
            if (parameter := signature.parameter(name)) is None:
                raise Refusal(f"{self} has no parameter {name}")
            arguments[name] = parameter.argument(f"{name} of {self}", value)
        with blaming(self.name):
            return function(**arguments)

    def _look_up(self, kinds: tuple[type, ...]) -> Any:
        module, name = import_module_of(self.name), self.name.partition(":")[2]
        found: Any = getattr(module, name, None)
        if isinstance(found, kinds) or (_is_function(found) and found in _latest):
            return found
        if _is_function(found):
            if not (required := _without_defaults(found)):
                return found
            raise Refusal(
                f"{self} should be a {_one_of(kinds)}, and is of type function. A function that "
                f"returns one needs a default for each argument, and has none for {required[0]}"
            )
        if hasattr(module, name):
            raise Refusal(f"{self} should be a {_one_of(kinds)}, and is of type {_type_of(found)}")
        offered = [key for key, value in vars(module).items() if isinstance(value, kinds)]
        functions = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and not _without_defaults(value)
        ]
        guess = nearest(name, offered + functions) or next(iter(offered), None)
        hint = f"It defines no {_one_of(kinds)}"
        hint = f"Did you mean {module.__name__}:{guess}?" if guess else hint
        raise Refusal(f"{self}: {getattr(module, '__file__', None)} has no {name}. {hint}")


def remembered(function: Function) -> Function:
    """Keep the latest results of a function of definitions, until `forget_results`."""
    _remembering.append(keeping := functools.lru_cache(maxsize=16)(function))
    return cast(Function, keeping)


def forget_results() -> None:
    """Call every function afresh from here on."""
    for keeping in _remembering:
        keeping.cache_clear()
    _latest.update({function: (kwargs, None) for function, (kwargs, _) in _latest.items()})


def _is_function(found: Any) -> bool:
    """A class or a callable object is more likely a slip, and is not called."""
    return inspect.isroutine(found) or isinstance(found, functools.partial)


def _without_defaults(function: Callable[..., Any]) -> list[str]:
    try:
        arguments = inspect.signature(function).parameters.values()
    except ValueError:  # A compiled function may have no signature.
        return ["its arguments"]
    named = (a for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD))
    return [argument.name for argument in named if argument.default is argument.empty]


def _one_of(kinds: tuple[type, ...]) -> str:
    return " or ".join(f"refqd_mpi.{kind.__name__}" for kind in kinds)


def _type_of(value: Any) -> str:
    return type(value).__name__
