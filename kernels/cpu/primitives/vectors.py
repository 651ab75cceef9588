"""Vectors of 16 lanes as values in Numba code. LLVM maps one to as many registers as the machine needs.

They take Python's operators, with a number standing for 16 of it. Comparing gives a mask, for `where` and `any_lane`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from prefixattn import counts

LANES = 16
VECTOR_BYTES = 64

jit = register_jitable(error_model="numpy")
inline = register_jitable(error_model="numpy", forceinline=True)
cdiv = inline(counts.cdiv)

Vector = Any  # in annotations: a value of one of the types below


class VectorType(types.Type):
    def __init__(self, element: types.Type, llvm_element: ir.Type) -> None:
        self.element, self.llvm = element, ir.VectorType(llvm_element, LANES)
        super().__init__(f"Vector({element})")


@register_model(VectorType)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm)


FLOATS = VectorType(types.float32, ir.FloatType())
WORDS = VectorType(types.uint32, ir.IntType(32))
HALVES = VectorType(types.uint16, ir.IntType(16))
BYTES = VectorType(types.uint8, ir.IntType(8))
MASK = VectorType(types.boolean, ir.IntType(1))


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    """The lanes of `second` are numbered after those of `first`."""
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    one_lane = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, ir.IntType(32)(0))
    return shuffle(builder, one_lane, one_lane, [0] * LANES)


def call_llvm(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    """One of LLVM's functions of floats."""
    signature = ir.FunctionType(FLOATS.llvm, [FLOATS.llvm] * len(vectors))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v16f32"), vectors)


def _first_vector(*operands: types.Type) -> VectorType | None:
    return next((operand for operand in operands if isinstance(operand, VectorType)), None)


def _as_vectors(context: Any, builder: ir.IRBuilder, to: Any, kinds: Any, values: Any) -> list[ir.Value]:
    return [
        value if kind == to else broadcast(builder, context.cast(builder, value, kind, to.element))
        for kind, value in zip(kinds, values)
    ]


def _define_operator(function: Callable, emit: Callable[..., ir.Value], result: VectorType | None = None) -> None:
    """`emit(builder, on_floats, left, right)` writes the instruction."""

    @type_callable(function)
    def infer(_: Any) -> Callable:
        def result_type(left: types.Type, right: types.Type) -> VectorType | None:
            vector = _first_vector(left, right)
            return vector and (result or vector)

        return result_type

    @lower_builtin(function, VectorType, VectorType)
    @lower_builtin(function, VectorType, types.Number)
    @lower_builtin(function, types.Number, VectorType)
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        vector = _first_vector(*signature.args)
        return emit(builder, vector == FLOATS, *_as_vectors(context, builder, vector, signature.args, values))


def _define_arithmetic(name: str, float_method: str, integer_method: str) -> None:
    def emit(builder: ir.IRBuilder, on_floats: bool, left: ir.Value, right: ir.Value) -> ir.Value:
        return getattr(builder, float_method if on_floats else integer_method)(left, right)

    _define_operator(getattr(operator, f"__{name}__"), emit)
    _define_operator(getattr(operator, f"__i{name}__"), emit)


def _define_comparison(name: str, sign: str) -> None:
    def emit(builder: ir.IRBuilder, on_floats: bool, left: ir.Value, right: ir.Value) -> ir.Value:
        return (builder.fcmp_ordered if on_floats else builder.icmp_unsigned)(sign, left, right)

    _define_operator(getattr(operator, name), emit, MASK)


_define_arithmetic("add", "fadd", "add")
_define_arithmetic("sub", "fsub", "sub")
_define_arithmetic("mul", "fmul", "mul")
_define_arithmetic("truediv", "fdiv", "")
_define_arithmetic("and", "", "and_")
_define_arithmetic("or", "", "or_")
_define_arithmetic("lshift", "", "shl")
_define_arithmetic("rshift", "", "lshr")
_define_comparison("lt", "<")
_define_comparison("gt", ">")
_define_comparison("eq", "==")


def _of_floats(emit: Callable[..., ir.Value], *operands: types.Type) -> tuple:
    """The signature and code of an intrinsic whose operands are floats, or numbers that stand for them."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return emit(builder, *_as_vectors(context, builder, FLOATS, signature.args, values))

    return FLOATS(*operands), lower


def _larger(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def _across(builder: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    for apart in 8, 4, 2, 1:
        x = combine(builder, x, shuffle(builder, x, x, [lane ^ apart for lane in range(LANES)]))
    return x


@intrinsic
def splat(_: Any, number: Any) -> tuple:
    return _of_floats(lambda builder, x: x, number)


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> tuple:
    """x * y + z, rounded once."""
    return _of_floats(lambda builder, *operands: call_llvm(builder, "fma", *operands), x, y, z)


@intrinsic
def sqrt(_: Any, x: Any) -> tuple:
    return _of_floats(lambda builder, x: call_llvm(builder, "sqrt", x), x)


@intrinsic
def absolute(_: Any, x: Any) -> tuple:
    return _of_floats(lambda builder, x: call_llvm(builder, "fabs", x), x)


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> tuple:
    """Gives y where either is NaN."""
    return _of_floats(_larger, x, y)


@intrinsic
def max_of_lanes(_: Any, x: Any) -> tuple:
    """In every lane."""
    return _of_floats(lambda builder, x: _across(builder, x, _larger), x)


@intrinsic
def sum_of_lanes(_: Any, x: Any) -> tuple:
    """In every lane, added as a fixed tree."""
    return _of_floats(lambda builder, x: _across(builder, x, ir.IRBuilder.fadd), x)


@intrinsic
def lane_numbers(_: Any) -> tuple:
    """0.0 to 15.0."""
    return FLOATS(), lambda *_: FLOATS.llvm([float(lane) for lane in range(LANES)])


@intrinsic
def first_lane(_: Any, x: Any) -> tuple:
    return x.element(x), lambda context, builder, _, values: builder.extract_element(values[0], ir.IntType(32)(0))


@intrinsic
def where(_: Any, mask: Any, x: Any, y: Any) -> tuple:
    result: Any = _first_vector(x, y)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.select(values[0], *_as_vectors(context, builder, result, signature.args[1:], values[1:]))

    return result(MASK, x, y), lower


@intrinsic
def any_lane(_: Any, mask: Any) -> tuple:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        lanes = builder.bitcast(values[0], ir.IntType(LANES))
        return builder.icmp_unsigned("!=", lanes, lanes.type(0))

    return types.boolean(MASK), lower


def _conversion(to: VectorType, method: str) -> Any:
    @intrinsic
    def convert(_: Any, x: Any) -> tuple:
        return to(x), lambda context, builder, _, values: getattr(builder, method)(values[0], to.llvm)

    return convert


to_bits = _conversion(WORDS, "bitcast")
from_bits = _conversion(FLOATS, "bitcast")
to_float = _conversion(FLOATS, "sitofp")
extend_to_words = _conversion(WORDS, "zext")
extend_to_halves = _conversion(HALVES, "zext")
cut_to_halves = _conversion(HALVES, "trunc")
cut_to_bytes = _conversion(BYTES, "trunc")
