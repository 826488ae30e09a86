"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from engine.ir.graph import Node
from engine.ir.tensor import Array, Shape
from engine.ops.elementwise import hard_sigmoid
from engine.ops.registry import OPS, MatrixWork, op


def _affine(x: Array, alpha: float = 1, beta: float = 0) -> Array:
    return np.asarray(alpha * x + beta)


def _scaled_tanh(x: Array, alpha: float = 1, beta: float = 1) -> Array:
    return np.asarray(alpha * np.tanh(beta * x))


# Each activation, and the parameters that it takes from `activation_alpha` and `activation_beta`.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    **{name.lower(): (OPS[name].kernel, ()) for name in ("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus")},
    **{name.lower(): (OPS[name].kernel, ("alpha",)) for name in ("LeakyRelu", "ThresholdedRelu", "Elu")},
    "hardsigmoid": (hard_sigmoid, ("alpha", "beta")),
    "affine": (_affine, ("alpha", "beta")),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
}
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}  # whether each runs backwards

# Maps a direction index, one step's projected input and the previous states to the next states.
Cell = Callable[[int, Array, list[Array]], list[Array]]
Projection = Callable[[int, Array], Array]  # multiplies an input by the weights of one direction


def infer_recurrent_shapes(
    x: Shape, w: Shape, r: Shape, *_: object, direction: str, layout: int = 0, **__: object
) -> list[Shape]:
    step_count, batch = x[1::-1] if layout else x[:2]
    direction_count = len(_DIRECTIONS[direction])
    hidden = r[2]
    if layout:
        return [(batch, step_count, direction_count, hidden), *[(batch, direction_count, hidden)] * 2]
    return [(step_count, direction_count, batch, hidden), *[(direction_count, batch, hidden)] * 2]


def _count_work(node: Node) -> MatrixWork:
    x = node.get_input_desc(0).origin_shape
    direction_count, *matrix_shape = node.get_input_desc(2).origin_shape
    hidden, gate_width = sorted(matrix_shape)
    return MatrixWork(direction_count, x[0] * x[1], x[2] + hidden, gate_width)


def _find_unsupported_activation(node: Node) -> str | None:
    unknown_names = [name for name in node.attrs.get("activations", ()) if name.lower() not in _ACTIVATIONS]
    return f"the activation {unknown_names[0]}" if unknown_names else None


def _build_activations(
    defaults: Sequence[str],
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int = 0,
) -> Callable[[int, int, Array], Array]:
    pending = {"alpha": list(activation_alpha), "beta": list(activation_beta)}
    functions = []
    for name in activations or [*defaults] * 2:
        function, parameter_names = _ACTIVATIONS[name.lower()]
        arguments = {key: pending[key].pop(0) for key in parameter_names if pending[key]}
        functions.append(partial(function, **arguments))

    def activate(direction_index: int, activation_index: int, x: Array) -> Array:
        # onnxruntime clips the gate inputs, but not an LSTM's cell state.
        return functions[direction_index * len(defaults) + activation_index](
            x if clip is None or activation_index == 2 else np.clip(x, -clip, clip)
        )

    return activate


def _run_sequence(
    cell: Cell,
    x: Array,
    project: Projection,
    bias: Array,
    lengths: Array | None,
    initial_states: list[Array | None],
    hidden: int,
    direction: str,
    layout: int,
) -> list[Array]:
    """Run `cell` over each sequence. Steps beyond a sequence's length output zeros and leave its states unchanged."""
    if layout:
        x = x.swapaxes(0, 1)
        initial_states = [None if state is None else state.swapaxes(0, 1) for state in initial_states]
    directions = _DIRECTIONS[direction]
    step_count, batch = x.shape[:2]
    y = np.zeros((step_count, len(directions), batch, hidden), x.dtype)
    zero_state = np.zeros((len(directions), batch, hidden), x.dtype)
    final_states = [np.array(zero_state if state is None else state) for state in initial_states]
    limits = np.full((batch, 1), step_count) if lengths is None else lengths[:, None]
    for direction_index, is_backward in enumerate(directions):
        projected = project(direction_index, x) + bias[direction_index]
        states = [final_state[direction_index] for final_state in final_states]
        for step in range(step_count)[:: -1 if is_backward else 1]:
            updated = cell(direction_index, projected[step], states)
            states = [np.where(step < limits, new, old) for new, old in zip(updated, states, strict=True)]
            y[step, direction_index] = np.where(step < limits, states[0], 0)
        for final_state, state in zip(final_states, states, strict=True):
            final_state[direction_index] = np.where(limits > 0, state, 0)
    return (
        [y.transpose(2, 0, 1, 3), *(final_state.swapaxes(0, 1) for final_state in final_states)]
        if layout
        else [y, *final_states]
    )


def _build_projection(w: Array) -> Projection:
    return lambda direction_index, x: x @ w[direction_index].T


def _split_biases(b: Array | None, x: Array, width: int) -> list[Array]:
    """Return the input bias and the recurrent bias."""
    return [np.zeros((2, width), x.dtype)] * 2 if b is None else np.split(b, 2, axis=1)


RECURRENT_FIELDS: dict[str, Any] = {
    "formats": "breaks",
    "matrix_work": _count_work,
    "unsupported": _find_unsupported_activation,
    "exact_inputs": (4,),
    "other_attrs": ("activations", "activation_alpha", "activation_beta", "clip", "hidden_size"),
}


@op("RNN", "other", infer_recurrent_shapes, **RECURRENT_FIELDS)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    **attrs: Any,
) -> list[Array]:
    activate = _build_activations(["tanh"], **attrs)
    input_bias, recurrent_bias = _split_biases(b, x, w.shape[1])

    def run_cell(direction_index: int, projected: Array, states: list[Array]) -> list[Array]:
        return [activate(direction_index, 0, projected + states[0] @ r[direction_index].T)]

    return _run_sequence(
        run_cell, x, _build_projection(w), input_bias + recurrent_bias, lengths, [h], r.shape[2], direction, layout
    )


@op("GRU", "other", infer_recurrent_shapes, **RECURRENT_FIELDS)
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> list[Array]:
    activate = _build_activations(["sigmoid", "tanh"], **attrs)
    input_bias, recurrent_bias = _split_biases(b, x, w.shape[1])
    gate_width = 2 * r.shape[2]

    def run_cell(direction_index: int, projected: Array, states: list[Array]) -> list[Array]:
        (previous,) = states
        gate_inputs = (
            projected[:, :gate_width]
            + previous @ r[direction_index, :gate_width].T
            + recurrent_bias[direction_index, :gate_width]
        )
        update, reset = np.split(activate(direction_index, 0, gate_inputs), 2, axis=1)
        if linear_before_reset:
            recurrent_term = reset * (
                previous @ r[direction_index, gate_width:].T + recurrent_bias[direction_index, gate_width:]
            )
        else:
            recurrent_term = (reset * previous) @ r[direction_index, gate_width:].T + recurrent_bias[
                direction_index, gate_width:
            ]
        return [
            (1 - update) * activate(direction_index, 1, projected[:, gate_width:] + recurrent_term) + update * previous
        ]

    return _run_sequence(run_cell, x, _build_projection(w), input_bias, lengths, [h], r.shape[2], direction, layout)


@op("LSTM", "other", infer_recurrent_shapes, **RECURRENT_FIELDS)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    *rest: Any,
    direction: str = "forward",
    layout: int = 0,
    input_forget: int = 0,
    **attrs: Any,
) -> list[Array]:
    return run_lstm(
        _build_projection(w), _build_projection(r), r.shape[2], direction, layout, input_forget, x, *rest, **attrs
    )


def run_lstm(
    project: Projection,
    project_state: Projection,
    hidden: int,
    direction: str,
    layout: int,
    input_forget: int,
    x: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    peepholes: Array | None = None,
    **attrs: Any,
) -> list[Array]:
    activate = _build_activations(["sigmoid", "tanh", "tanh"], **attrs)
    input_bias, recurrent_bias = _split_biases(b, x, 4 * hidden)

    def run_cell(direction_index: int, projected: Array, states: list[Array]) -> list[Array]:
        input_gate, output_gate, forget_gate, candidate = np.split(
            projected + project_state(direction_index, states[0]), 4, axis=1
        )
        peephole_weights: Any = (0, 0, 0) if peepholes is None else np.split(peepholes[direction_index], 3)
        input_gate = activate(direction_index, 0, input_gate + peephole_weights[0] * states[1])
        forget_gate = (
            1 - input_gate
            if input_forget
            else activate(direction_index, 0, forget_gate + peephole_weights[2] * states[1])
        )
        cell_state = forget_gate * states[1] + input_gate * activate(direction_index, 1, candidate)
        return [
            activate(direction_index, 0, output_gate + peephole_weights[1] * cell_state)
            * activate(direction_index, 2, cell_state),
            cell_state,
        ]

    return _run_sequence(run_cell, x, project, input_bias + recurrent_bias, lengths, [h, c], hidden, direction, layout)
