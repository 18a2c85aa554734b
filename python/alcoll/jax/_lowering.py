"""How the primitive runs: as the XLA FFI handler, or as a callback that makes the eager call."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, dispatch
from jax.experimental import io_callback
from jax.interpreters import mlir

from alcoll import _native
from alcoll._adapters.protocol import refuse_rocm
from alcoll.jax._hooks import check_launching
from alcoll.jax._host import check_narrow, narrowed
from alcoll.jax._primitive import Call, collective, result_types
from alcoll.jax._trees import leaves_like

_TARGET, _IDLE = "alcoll", "alcoll_idle"
_WIDE = ("int64", "uint64", "float64", "complex128")


def _emit(context: Any, leaves: Sequence[Any], link: Any, link_type: Any, **attributes: Any) -> Any:
    """The custom call, with a last operand and result that put it in order."""
    linked = context.replace(
        avals_in=[*context.avals_in, link_type], avals_out=[*context.avals_out, link_type]
    )
    return _ffi.ffi_lowering(_TARGET, has_side_effect=True)(linked, *leaves, link, **attributes)


def _as_handler(context: Any, leaves: Sequence[Any], token: Any, call: Call) -> Any:
    return _emit(context, leaves, token, core.abstract_token, call=call.describe())


def _as_handler_without_tokens(context: Any, leaves: Sequence[Any], token: Any, call: Call) -> Any:
    """Before jaxlib 0.6 a token aborts a CPU handler, so idle calls turn it to a byte and back."""

    def convert(value: Any, old: Any, new: Any) -> Any:
        idle = _ffi.ffi_lowering(_IDLE, has_side_effect=True, api_version=1)
        return idle(context.replace(avals_in=[old], avals_out=[new]), value)[0]

    byte = jax.core.ShapedArray((1,), np.dtype("uint8"))
    link = convert(token, core.abstract_token, byte)
    *results, link = _emit(context, leaves, link, byte, call=call.describe(), chained=np.int64(1))
    return *results, convert(link, byte, core.abstract_token)


def _call_eagerly(call: Call, types: Sequence[Any], *operands: Any) -> list[Any]:
    constants = call.constants or (None,) * len(operands)
    leaves = [
        np.asarray(operand) if constant is None else constant.value
        for operand, constant in zip(operands, constants, strict=True)
    ]
    x = _native.unflatten(call.nesting, leaves)
    x = {call.role.strip(): x} if call.role else x
    options = {key: getattr(call, key) for key in ("op", "root", "algorithm")}
    method = getattr(_native if call.is_on_world else call.comm, call.name)
    result = method(x, **{key: value for key, value in options.items() if value is not None})
    if result is None:
        return [np.zeros(kind.shape, kind.dtype) for kind in types]
    return [
        leaf if constant is None else narrowed(leaf, constant, kind.dtype)
        for leaf, constant, kind in zip(leaves_like(x, result), constants, types, strict=True)
    ]


def _in_words(x: Any) -> Any:
    """A callback's thread lacks a `with jax.enable_x64()`, and would narrow 64-bit values."""
    return x.reshape(-1).view(np.uint32) if x.dtype.name in _WIDE else x


def _from_words(words: Any, kind: Any) -> Any:
    return words.view(kind.dtype).reshape(kind.shape) if kind.dtype.name in _WIDE else words


def _as_callback(context: Any, leaves: Sequence[Any], token: Any, call: Call) -> Any:
    given, wanted = context.avals_in, context.avals_out

    def on_host(*words: Any) -> list[Any]:
        operands = map(_from_words, map(np.asarray, words), given)
        return [_in_words(result) for result in _call_eagerly(call, wanted, *operands)]

    def call_back(*operands: Any) -> list[Any]:
        types = [jax.eval_shape(_in_words, kind) for kind in wanted]
        words = io_callback(on_host, types, *map(_in_words, operands), ordered=True)
        return list(map(_from_words, words, wanted))

    # It gets our token in place of its own, which would not order it among the other calls.
    (effect,) = jax.make_jaxpr(call_back)(*context.avals_in).effects
    inner = context.replace(tokens_in=mlir.TokenSet({effect: token}), tokens_out=None)
    results = mlir.lower_fun(call_back, multiple_results=True)(inner, *leaves)
    return *results, inner.tokens_out.get(effect)


def _on_cpu(context: Any, leaves: Sequence[Any], token: Any, call: Call) -> Any:
    if call.constants:
        return _as_callback(context, leaves, token, call)
    route = _as_handler if jax.__version_info__ >= (0, 6) else _as_handler_without_tokens
    return route(context, leaves, token, call)


def _on_cuda(context: Any, leaves: Sequence[Any], token: Any, call: Call) -> Any:
    if call.is_on_host:
        return _as_callback(context, leaves, token, call)
    # No eager call mixes devices, so there is none to pair with, and the arrays stay on the GPU.
    if call.constants:
        check_narrow(call.constants, context.avals_in, call.op, call.comm.size())
    return _as_handler(context, leaves, token, call)


def _lower(route: Any, context: Any, *leaves: Any, call: Call) -> Any:
    check_launching()
    *results, token = route(context, leaves, context.tokens_in.get(call.effect), call)
    context.set_tokens_out(mlir.TokenSet({call.effect: token}))
    return results


def _run(*leaves: Any, call: Call) -> Any:
    """Outside jit. A function would be compiled for each value of a constant."""
    if call.constants and jax.default_backend() == "cpu":
        types = result_types(*leaves, call=call)
        return [
            jnp.asarray(result.item() if kind.weak_type and not kind.shape else result)
            for result, kind in zip(_call_eagerly(call, types, *leaves), types, strict=True)
        ]
    return dispatch.apply_primitive(collective, *leaves, call=call)


collective.def_impl(_run)

# It left `jax.extend` in JAX 0.5.
_ffi = importlib.import_module("jax.ffi" if hasattr(jax, "ffi") else "jax.extend.ffi")

# JAX keeps a target until its platform is loaded, which may be never.
_ffi.register_ffi_target(_TARGET, _native.xla_handler("host"), platform="cpu")
_ffi.register_ffi_target(_TARGET, _native.xla_handler("cuda"), platform="CUDA")
if jax.__version_info__ < (0, 6):
    _ffi.register_ffi_target(_IDLE, _native.xla_handler("idle"), platform="cpu", api_version=0)
mlir.register_lowering(collective, functools.partial(_lower, _on_cpu), platform="cpu")
mlir.register_lowering(collective, functools.partial(_lower, _on_cuda), platform="cuda")
mlir.register_lowering(collective, refuse_rocm, platform="rocm")
