"""The element-wise kernels of the network, in float32. BLAS computes the matrix products.

A batch is an (n_members, n_rows, width) array. Polynomials replace the C library's functions,
since they vectorise. They are accurate to about four digits, which training does not notice.
"""

import numpy as np
from numba import float32, uint64

from curvecast.core.arrays import Float32Array, IntArray
from curvecast.core.jit import Float32Matrix, Float32Tensor, IntMatrix, helper, kernel

_ONE, _HALF, _TURN = np.float32(1), np.float32(0.5), np.float32(2 * np.pi)
_SINE = tuple(map(np.float32, [-1 / 5040, 1 / 120, -1 / 6, 1]))
_COSINE = tuple(map(np.float32, [1 / 40320, -1 / 720, 1 / 24, -1 / 2, 1]))
# A Padé approximant of tanh, which reaches 1 at the bound.
_TANH_NUMERATOR = tuple(map(np.float32, [1, 378, 17325, 135135]))
_TANH_DENOMINATOR = tuple(map(np.float32, [28, 3150, 62370, 135135]))
_TANH_BOUND = np.float32(4.97)
FIRST_MOMENT_DECAY, SECOND_MOMENT_DECAY = np.float32(0.9), np.float32(0.98)
_EPSILON = np.float32(1e-8)


@helper
def _evaluate_polynomial(coefficients: tuple[np.float32, ...], x: np.float32) -> np.float32:
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


@helper
def _compute_wave(turns: np.float32) -> tuple[np.float32, np.float32]:
    """Return the sine and cosine of 2π `turns`, from those of half the reduced angle."""
    angle = (turns - np.floor(turns + _HALF)) * float32(np.pi)
    sine = angle * _evaluate_polynomial(_SINE, angle * angle)
    cosine = _evaluate_polynomial(_COSINE, angle * angle)
    return (sine + sine) * cosine, _ONE - (sine + sine) * sine


@helper
def _compute_sigmoid(x: np.float32) -> np.float32:
    half = _HALF * x
    half = half if half < _TANH_BOUND else _TANH_BOUND
    half = half if half > -_TANH_BOUND else -_TANH_BOUND
    numerator = half * _evaluate_polynomial(_TANH_NUMERATOR, half * half)
    return _HALF + _HALF * numerator / _evaluate_polynomial(_TANH_DENOMINATOR, half * half)


@kernel(writes=["gathered", "embedded"])
def embed_inputs(
    inputs: Float32Matrix,
    rows: IntMatrix,
    sources: IntArray,
    scales: Float32Matrix,
    frequencies: Float32Matrix,
    phases: Float32Matrix,
    gathered: Float32Tensor,
    embedded: Float32Tensor,
) -> None:
    """Fill `embedded` for each member's `rows` of `inputs`, and `gathered` with what it read."""
    n_inputs = uint64(inputs.shape[1])
    for m in range(len(rows)):
        for i in range(rows.shape[1]):
            row = uint64(rows[m, i])
            for j in range(n_inputs):
                gathered[m, i, j] = inputs[row, j]
                embedded[m, i, j] = scales[m, j] * inputs[row, j]
            for j in range(uint64(len(sources))):
                gathered[m, i, n_inputs + j] = inputs[row, uint64(sources[j])]
            for j in range(uint64(len(sources))):
                turns = gathered[m, i, n_inputs + j] * frequencies[m, j] + phases[m, j]
                embedded[m, i, n_inputs + j] = scales[m, n_inputs + j] * _compute_wave(turns)[0]


@kernel(writes=["scale_gradients", "frequency_gradients", "phase_gradients"])
def backpropagate_embedding(
    gathered: Float32Tensor,
    gradients: Float32Tensor,
    scales: Float32Matrix,
    frequencies: Float32Matrix,
    phases: Float32Matrix,
    scale_gradients: Float32Matrix,
    frequency_gradients: Float32Matrix,
    phase_gradients: Float32Matrix,
) -> None:
    """Add the gradients of the embedding's parameters, given the `gradients` of its output."""
    n_inputs = uint64(scales.shape[1] - phases.shape[1])
    for m in range(len(gathered)):
        for i in range(gathered.shape[1]):
            for j in range(n_inputs):
                scale_gradients[m, j] += gradients[m, i, j] * gathered[m, i, j]
            for j in range(uint64(phases.shape[1])):
                value, gradient = gathered[m, i, n_inputs + j], gradients[m, i, n_inputs + j]
                sine, cosine = _compute_wave(value * frequencies[m, j] + phases[m, j])
                slope = gradient * scales[m, n_inputs + j] * cosine * _TURN
                scale_gradients[m, n_inputs + j] += gradient * sine
                frequency_gradients[m, j] += slope * value
                phase_gradients[m, j] += slope


@kernel(writes=["values", "slopes"])
def activate(
    values: Float32Tensor, biases: Float32Matrix, mask: Float32Array, slopes: Float32Tensor
) -> None:
    """Replace `values` with SiLU(values + biases) times the dropout `mask`, and fill `slopes`."""
    _, n_rows, width = values.shape
    for m in range(len(values)):
        for i in range(n_rows):
            offset = uint64((m * n_rows + i) * width)
            for j in range(uint64(width)):
                x = values[m, i, j] + biases[m, j]
                sigmoid = _compute_sigmoid(x)
                gate = sigmoid * mask[offset + j]
                values[m, i, j] = x * gate
                slopes[m, i, j] = gate * (_ONE + x * (_ONE - sigmoid))


@kernel(writes=["gradients", "bias_gradients"])
def backpropagate_activation(
    slopes: Float32Tensor, gradients: Float32Tensor, bias_gradients: Float32Matrix
) -> None:
    """Multiply `gradients` by `slopes` in place, and add them to `bias_gradients`."""
    for m in range(len(slopes)):
        for i in range(slopes.shape[1]):
            for j in range(slopes.shape[2]):
                gradient = gradients[m, i, j] * slopes[m, i, j]
                gradients[m, i, j] = gradient
                bias_gradients[m, j] += gradient


@kernel(writes=["state"])
def apply_adamw(
    state: Float32Matrix,
    start: int,
    stop: int,
    step_size: float,
    retention: float,
    averaging: float,
) -> None:
    """Update the columns from `start` to `stop` of `state`, and clear their gradients.

    Its rows are the parameters, their gradients, the two moments and the parameters' running mean.
    """
    values, gradients = state[0, start:stop], state[1, start:stop]
    means, squares, averages = state[2, start:stop], state[3, start:stop], state[4, start:stop]
    for i in range(len(values)):
        # The offset keeps the moments of an unused weight from becoming slow subnormal numbers.
        gradient, gradients[i] = gradients[i] + float32(1e-15), 0
        mean = gradient + FIRST_MOMENT_DECAY * (means[i] - gradient)
        square = gradient * gradient + SECOND_MOMENT_DECAY * (squares[i] - gradient * gradient)
        step = float32(step_size) * mean / (np.sqrt(square) + _EPSILON)
        means[i], squares[i], values[i] = mean, square, float32(retention) * values[i] - step
    for i in range(len(values)):
        averages[i] += float32(averaging) * (values[i] - averages[i])
