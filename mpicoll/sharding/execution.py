"""Runs one step on this rank's pieces: moves the inputs, calls the kernel, and finishes a 0-d result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll.errors import ArgumentTypeError
from mpicoll.payloads.devices import namespace
from mpicoll.sharding.layout import Spec
from mpicoll.sharding.mesh import remembered
from mpicoll.sharding.ops.shapes import Pin
from mpicoll.sharding.rule import Place, Rule, Step
from mpicoll.sharding.steps import natural_step
from mpicoll.sharding.transfer import Mover, movers

_ndarray = np.ndarray


@remembered
def one_of(spec: Spec) -> Spec:
    """One object for all equal specs, which caches then find without comparing them."""
    return spec


@remembered
def finished(spec: Spec) -> Spec:
    return one_of(spec.finished())


class Program:
    """All that running a step on this rank needs, worked out once from shapes and layouts."""

    def __init__(self, step: Step, given: Sequence[Spec], eager: bool) -> None:
        if step.output.dtype.hasobject:
            raise ArgumentTypeError(f"{step.rule.name} would give a sharded array of dtype {step.output.dtype}")
        self.place, self.kernel = Place(step, step.output.layout.mesh.communicator().rank), step.rule.kernel
        self.check = step.rule.values_check(*given)
        self.moves: list[tuple[int, Mover]] = []
        self.finishing: list[tuple[int, Spec]] = []  # inputs that the caller finishes, since it may have done so before
        for position, (old, new) in enumerate(zip(given, step.inputs, strict=True)):
            if eager and old.layout and old.layout.pending and not new.layout.pending:
                self.finishing.append((position, one_of(new)))
            else:
                self.moves += [(position, mover) for mover in movers(old, new)]
        finishes = eager and not step.output.ndim and not isinstance(step.rule, Pin)
        self.plain = [position for position, spec in enumerate(given) if type(spec) is Spec and spec.layout is None]
        self.output = finished(step.output) if finishes else one_of(step.output)
        self.finishers = movers(step.output, self.output)
        self.stays = not (self.moves or self.finishing or step.output.layout.pending)

    def laid_out(self, pieces: list[Any], like: Any) -> list[Any]:
        for position, mover in self.moves:
            pieces[position] = mover(pieces[position])
        for position in self.plain:
            pieces[position] = namespace(like).asarray(pieces[position])
        return pieces

    def run(self, pieces: list[Any], like: Any) -> Any:
        piece = self.kernel(self.place, *(self.laid_out(pieces, like) if self.moves or self.plain else pieces))
        if type(piece) is not _ndarray:
            piece = namespace(like).asarray(piece)
        for finisher in self.finishers:
            piece = finisher(piece)
        return piece


@remembered
def natural_program(rule: Rule, *specs: Spec) -> Program:
    return Program(natural_step(rule, specs), specs, eager=True)


@remembered
def chosen_program(step: Step, *specs: Spec) -> Program:
    return Program(step, specs, eager=False)
