//! Python's own numbers, as 0-d tensors.

use alcoll_core::{Block, DType, Device, Element, Tensor};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt, PyList};

use super::Access;
use crate::errors::raise;

/// `None` if `object` is no number. NumPy's float64 and complex128 are subclasses, and not taken.
pub fn take(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Option<(Tensor, Block)>> {
    let pair = |low: f64, high: f64| i128::from(low.to_bits()) | i128::from(high.to_bits()) << 64;
    let (dtype, bits) = if let Ok(float) = object.cast_exact::<PyFloat>() {
        (DType::Float64, pair(float.value(), 0.0))
    } else if let Ok(flag) = object.cast_exact::<PyBool>() {
        (DType::Bool, flag.is_true().into())
    } else if let Ok(complex) = object.cast_exact::<PyComplex>() {
        (DType::Complex128, pair(complex.real(), complex.imag()))
    } else if object.is_instance_of::<PyInt>() {
        let value = object
            .extract::<i64>()
            .map(i128::from)
            .or_else(|_| object.extract::<u64>().map(i128::from));
        let too_large = |_| {
            PyValueError::new_err(
                "an int must fit in 64 bits. Convert it to float, or use broadcast_object or allgather_object.",
            )
        };
        (DType::BigInt, value.map_err(too_large)?)
    } else {
        return Ok(None);
    };
    if access != Access::Read {
        return Err(PyTypeError::new_err(
            "cannot write to a Python number: it is immutable. Use the form that returns a new value.",
        ));
    }
    let block = Block::new(size_of::<i128>()).map_err(raise)?;
    // SAFETY: the block is aligned and that large, and the caller holds it until the call has ended.
    let tensor = unsafe {
        block.data().cast::<i128>().write(bits);
        Tensor::new(
            block.data(),
            Element::Number(dtype),
            &[],
            None,
            Device::Host,
        )
    };
    Ok(Some((tensor, block)))
}

/// The number in a filled block, or the list of them if `shape` has an axis.
pub fn read<'py>(
    py: Python<'py>,
    dtype: DType,
    block: &Block,
    shape: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the call has filled the block.
    let bytes = unsafe { std::slice::from_raw_parts(block.data(), block.size()) };
    let mut numbers = bytes.chunks_exact(dtype.size()).map(|bytes| {
        let float = |at: usize| f64::from_le_bytes(bytes.as_chunks().0[at]);
        match dtype {
            DType::Bool => (bytes[0] != 0).into_bound_py_any(py),
            DType::Float64 => float(0).into_bound_py_any(py),
            DType::Complex128 => Ok(PyComplex::from_doubles(py, float(0), float(1)).into_any()),
            _ => match i128::from_le_bytes(bytes.as_chunks().0[0]) {
                i128::MAX | ..=-0x7fff_ffff_ffff_ffff_ffff_ffff_ffff_ffff => Err(
                    PyOverflowError::new_err("the result does not fit in 128 bits. Use floats."),
                ),
                value => i64::try_from(value).map_or_else(
                    |_| value.into_bound_py_any(py),
                    |small| small.into_bound_py_any(py),
                ),
            },
        }
    });
    match shape {
        [] => numbers.next().expect("one number"),
        _ => Ok(PyList::new(py, numbers.collect::<PyResult<Vec<_>>>()?)?.into_any()),
    }
}
