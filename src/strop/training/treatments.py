"""What a file declares for each weight's gradient: clipping, a penalty in the loss, and decay."""

from collections.abc import Mapping, Sequence

from strop.graph import ops
from strop.graph.core import Value, Variable
from strop.graph.parameters import Treatment


def remaining(
    declared: Mapping[Variable, Treatment], names_optimizer: bool, names_loss: bool
) -> dict[Variable, Treatment]:
    """A user's own optimizer replaces the file's clipping and decay, and their own loss replaces its penalties."""
    kept = {x: Treatment(penalty=each.penalty) if names_optimizer else each for x, each in declared.items()}
    return {x: each._replace(penalty=0) if names_loss else each for x, each in kept.items()}


def shortening(squares: Value, limit: float) -> Value:
    """The factor that brings gradients whose squares have this sum within a limit on their norm."""
    return ops.minimum(limit / (ops.sqrt(squares) + 1e-6), 1)


def treated(
    weights: Sequence[Variable], gradients: Sequence[Value], treatments: Mapping[Variable, Treatment]
) -> list[Value]:
    each = [treatments.get(weight, Treatment()) for weight in weights]
    squares = sum((ops.sum(g * g) for g, own in zip(gradients, each, strict=True) if own.limit), ops.constant(0.0))
    results = []
    for weight, gradient, (limit, penalty, decay) in zip(weights, gradients, each, strict=True):
        gradient = gradient * shortening(squares, limit) if limit else gradient
        results.append(gradient + (penalty + decay) * weight.value if penalty + decay else gradient)
    return results


def penalties(treatments: Mapping[Variable, Treatment]) -> list[Value]:
    """What is added to the reported loss. The norm is not squared, although the gradient is as if it were."""
    penalised = [(weight.value, each.penalty) for weight, each in treatments.items() if each.penalty]
    return [0.5 * penalty * ops.sqrt(ops.sum(x * x)) for x, penalty in penalised]
